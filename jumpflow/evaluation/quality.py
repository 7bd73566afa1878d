"""The quality of samples: perplexity under a judge, with the entropy and repetition that keep it honest."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batches.scoring import evenly
from ..errors import UserError, brief, extra
from ..parts.model import Model
from ..system.ranks import Ranks
from ..system.stock import load_stock, quiet_transformers
from ..tokens.pretrained import reject_if_empty
from ..tokens.store import Store

NGRAM = 4


class Judge:
    """A causal language model. It waits on the CPU, and takes a device only while it reads."""

    def __init__(self, name: str, batch_size: int = 4) -> None:
        transformers = quiet_transformers()
        self.name, self.batch_size = name, batch_size
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            reject_if_empty(self.tokenizer)
            self.model = load_stock("AutoModelForCausalLM", name, len(self.tokenizer))
            with torch.no_grad():
                before_a, before_b = self.model(torch.tensor([[2, 3], [2, 4]])).logits[:, 0]
            if not torch.allclose(before_a, before_b, atol=1e-3):
                raise ValueError("it sees the tokens that it is to predict")
        except Exception as error:  # the library raises many kinds
            raise UserError(
                f"Cannot load the judge {name}: {brief(error)}\nSet judge to a causal language model."
            ) from None
        self.start = self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        if self.start is None:
            raise UserError(
                f"The judge {name} has no token that starts or ends a text. Choose a causal language model."
            )
        self.context = min(getattr(self.model.config, "max_position_embeddings", 2048), 2048)

    @torch.no_grad()
    def read(self, texts: Sequence[str], device: torch.device, features: bool = False) -> tuple[Tensor, Tensor]:
        """Each text's nats and tokens, [n, 2], and with `features` its last hidden state, [n, D].

        Every token is scored, the first after a start token. A text longer than the context is read in
        consecutive windows, each after a start token. An empty one has no tokens.
        """
        windows = []
        for number, text in enumerate(texts):
            ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
            starts = range(0, len(ids) or 1, self.context - 1)
            windows += [(number, torch.tensor([self.start, *ids[i : i + self.context - 1]])) for i in starts]
        totals, states = torch.zeros(len(texts), 2, dtype=torch.float64), {}
        self.model.to(device).eval()
        for first in range(0, len(windows), self.batch_size):
            batch = windows[first : first + self.batch_size]
            # Padding comes last, where a causal model's earlier positions cannot see it.
            tokens = torch.nn.utils.rnn.pad_sequence([ids for _, ids in batch], batch_first=True).to(device)
            output = self.model(
                tokens, attention_mask=torch.ones_like(tokens), use_cache=False, output_hidden_states=features
            )
            for place, (number, ids) in enumerate(batch):
                nats = F.cross_entropy(
                    output.logits[place, : len(ids) - 1], tokens[place, 1 : len(ids)], reduction="sum"
                )
                totals[number] += torch.tensor([nats.item(), len(ids) - 1], dtype=torch.float64)
                if features:
                    states[number] = output.hidden_states[-1][place, len(ids) - 1].cpu()
        self.model.cpu()
        return totals, torch.stack(list(states.values())) if states else torch.empty(0)


def entropy(tokens: Sequence[int]) -> float:
    """The entropy of a sample's own token frequencies, in nats."""
    return sum(count / len(tokens) * math.log(len(tokens) / count) for count in Counter(tokens).values())


def repetition(tokens: Sequence[int]) -> float:
    """The share of a sample's 4-grams that repeat an earlier one."""
    grams = [tuple(tokens[i : i + NGRAM]) for i in range(len(tokens) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def quality(samples: Sequence[Sequence[int]], model: Model, judge: Judge, ranks: Ranks) -> dict[str, Any]:
    """Perplexity is pooled over the judge's tokens. Entropy and repetition are means over samples, in the model's."""
    totals = torch.zeros(len(samples), 2, dtype=torch.float64)
    mine = slice(ranks.rank, None, ranks.size)
    totals[mine] = judge.read([model.tokenizer.decode(tokens) for tokens in samples[mine]], model.device)[0]
    nats, counts = ranks.summed(totals).T
    mean = (nats.sum() / counts.sum()).item() if counts.sum() else None
    stderr = None
    if mean is not None and len(samples) > 1:  # of a ratio of two sums, to first order
        stderr = math.exp(mean) * ((nats - mean * counts).std() * math.sqrt(len(samples)) / counts.sum()).item()
    return {
        "generative_perplexity": None if mean is None else math.exp(mean),
        "generative_perplexity_stderr": stderr,
        "entropy": sum(map(entropy, samples)) / len(samples),
        "repetition": sum(map(repetition, samples)) / len(samples),
        "samples": len(samples),
        "judge_tokens": int(counts.sum()),
    }


def real_samples(store: Store, model: Model, count: int, length: int) -> list[list[int]]:
    """Real text, cut as the samples are: evenly spaced runs of their length, or the starts of documents."""
    if model.layout.rows == "document":
        texts = (store.document(i)[1] for i in evenly(len(store.documents), count))
        return [text[: len(text) - len(model.layout.eos)][:length].tolist() for text in texts]
    starts = evenly(max(1, len(store.tokens) // length), count) * length
    return [store.tokens[start : start + length].tolist() for start in starts]


def mauve_score(
    samples: Sequence[Sequence[int]], real: Sequence[Sequence[int]], model: Model, judge: Judge, seed: int
) -> float:
    """On the judge's last hidden states, as `mauve-text` does with GPT-2 large."""
    p, q = (
        judge.read([model.tokenizer.decode(tokens) for tokens in side], model.device, features=True)[1]
        for side in (real, samples)
    )
    return float(extra("mauve", "mauve").compute_mauve(p_features=p.numpy(), q_features=q.numpy(), seed=seed).mauve)
