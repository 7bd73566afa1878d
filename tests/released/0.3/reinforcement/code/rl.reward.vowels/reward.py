def vowels(responses):
    return [sum(map(text.count, 'aeiou')) / 8 for text in responses]
