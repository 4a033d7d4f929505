"""Describes a config, with the defaults filled in."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import compress, groupby, pairwise, product
from typing import Any

from vidattn.config.arguments import arguments, defaults
from vidattn.config.build import EXAMPLE_SIZES, build_example, class_of, open_sizes
from vidattn.config.reader import Source
from vidattn.config.rules import load
from vidattn.config.types import Bound, Config, Lengths, Rule, Steps
from vidattn.config.writer import dump
from vidattn.core.runs import Step
from vidattn.core.selection import UNSET


def variant(rule: Rule) -> str:
    """Returns a rule's variant as one line of YAML, with all its keys but those that are None or left to the layer."""
    cls, built = class_of(rule.attention, rule.place), build_example(rule.attention, rule.place)
    left = {key: EXAMPLE_SIZES[key] for key in open_sizes(cls, rule.attention)}
    given, usual = {key: value for key, value in rule.attention.items() if key != "type"}, defaults(cls)
    keys = usual | arguments(cls, given | left, rule.place)
    keys = {key: getattr(built.selection, key) if built and value is UNSET else value for key, value in keys.items()}
    shown = {key: value for key, value in keys.items() if value is not None or usual.get(key, UNSET) is not None}
    return dump({"type": rule.type} | {key: shown[key] for key in shown if key not in left}, one_line=True)


def distinct_variants(configs: Iterable[Source]) -> dict[str, Mapping[str, Any]]:
    """Returns the mapping of each distinct variant in the configs, by its description."""
    found: dict[str, Mapping[str, Any]] = {}
    for config in map(load, configs):
        names = _variants(config)
        found |= {names[id(rule)]: rule.attention for rule in config.rules}
    return found


def table(config: Config, rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Puts headings above the rows of `rules` or `schedule`. Tokens and transformer show only where they are used."""
    shown = True, True, any(rule.size for rule in config.rules), config.place_of("transformer"), True
    return [tuple(compress(row, shown)) for row in (("Steps", "Layers", "Tokens", "Transformer", "Attention"), *rows)]


def rules(config: Config) -> Iterator[tuple[str, ...]]:
    """Yields the selectors and the variant of each rule, in the order written."""
    names = _variants(config)
    for rule in config.rules:
        layers = "all" if rule.layers is None else ", ".join(map(str, rule.layers))
        size = _lengths(rule.tokens or Lengths(), rule.pairs)
        yield _steps(rule.steps), layers, size, rule.transformer or "all", names[id(rule)]


def schedule(config: Config, steps: int, layers: int) -> Iterator[tuple[str, ...]]:
    """Yields the selectors and the variant that wins there in self-attention, for so many steps and layers."""
    by_layer, names = config.by_layer(layers, "the model"), _variants(config)

    def winners(transformer: str, tokens: int, number: int) -> list[str]:
        def holds(rule: Rule) -> bool:
            return rule.holds_at(Step(number, steps), transformer) and rule.holds_for(tokens, tokens)

        return [names[id(next(filter(holds, own)))] for own in by_layer]

    named = sorted({rule.transformer for rule in config.rules if rule.transformer})
    for transformer, lengths in product([*named, "others"], _distinct_lengths(config)):
        for row, numbers in groupby(range(steps), key=partial(winners, transformer, (lengths.above or 0) + 1)):
            when = _runs(numbers)
            for name in dict.fromkeys(row):
                where = _runs(layer for layer, own in enumerate(row) if own == name)
                yield when, where, _lengths(lengths), transformer, name


def _distinct_lengths(config: Config) -> list[Lengths]:
    """Cuts all lengths into ranges, within each of which the same variants run."""
    limits = [size.as_lengths() for rule in config.rules if (size := rule.size)]
    starts = sorted({each.below for each in limits if each.below} | {each.above + 1 for each in limits if each.above})

    def winners(tokens: int) -> list[Rule]:
        """Lists the rules that can win at a length."""
        held = [rule for rule in config.rules if rule.holds_for(tokens, tokens)]
        return held[max(n for n, rule in enumerate(held) if rule.is_for_all_but_size) :]

    def variants(tokens: int) -> list[object]:
        return [(rule.steps, rule.layers, rule.transformer, rule.attention) for rule in winners(tokens)]

    starts = [start for start in starts if variants(start) != variants(start - 1)]
    return [Lengths(start and start - 1, stop) for start, stop in pairwise([None, *starts, None])]


def _lengths(tokens: Lengths, pairs: Lengths | None = None) -> str:
    parts = [f"{word} {limit}" for word, limit in tokens.limits().items()]
    parts += [f"pairs {word} {limit}" for word, limit in (pairs or Lengths()).limits().items()]
    return ", ".join(parts) or "all"


def _variants(config: Config) -> dict[int, str]:
    """Describes the variant of each rule, by the rule's `id`. One that aliases repeat is described once."""
    distinct = {rule.identity(): rule for rule in config.rules}
    names = {identity: variant(rule) for identity, rule in distinct.items()}
    return {id(rule): names[rule.identity()] for rule in config.rules}


def _steps(steps: Steps | None) -> str:
    if steps is None:
        return "all"
    if steps.start == 0:
        return f"{'last' if steps.backwards else 'first'} {_bound(steps.stop)}"
    return f"from {_bound(steps.start)} to {_bound(steps.stop)}"


def _bound(bound: Bound) -> str:
    return str(bound) if isinstance(bound, int) else f"{float(100 * bound):g}%"


def _runs(numbers: Iterable[int]) -> str:
    """Writes ascending numbers as ranges, as in `0-3, 7`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
