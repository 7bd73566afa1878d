from jumpflow.flow import Ask


def left_to_right(chain, stride):
    while len(masked := chain.masked()):
        at = masked[:stride]
        draws = yield Ask(at, kappa=1 - len(masked) / len(chain.free))
        chain.tokens[at] = draws.tokens
