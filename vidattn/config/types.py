"""A config as rules: which variant runs in which layer, at which step and size."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from vidattn.config.build import Sizes, build_at
from vidattn.config.errors import Place, show
from vidattn.core.runs import Step
from vidattn.variants.base import Attention, Timing

Bound = int | Fraction  # A count of steps, or a share of them.

SELECTORS = "steps", "layers", "tokens", "pairs", "transformer"
TRANSFORMERS = "transformer", "transformer_2", "transformer_ref"  # The names that pipelines give them.
FIRST_STEP = Step(0, 2**31)  # Every rule for the first steps matches it.


@dataclass(frozen=True)
class Steps:
    """The steps `start <= n < stop`, counted from the last one if `backwards`."""

    start: Bound
    stop: Bound
    backwards: bool = False

    @property
    def are_first(self) -> bool:
        return self.start == 0 and not self.backwards

    def __contains__(self, step: Step) -> bool:
        start, stop = _count(self.start, step.total), _count(self.stop, step.total)
        return start <= (step.total - 1 - step.number if self.backwards else step.number) < stop


class Lengths(NamedTuple):
    """The counts that are more than `above`, and less than `below`. None is no limit."""

    above: int | None = None
    below: int | None = None

    def limits(self) -> dict[str, int]:
        """Returns the limits that there are, as in a config."""
        return {word: limit for word, limit in self._asdict().items() if limit is not None}

    def holds(self, count: int) -> bool:
        return (self.above is None or count > self.above) and (self.below is None or count < self.below)


class Size(NamedTuple):
    """The calls whose queries, and whose queries times keys, are within these limits."""

    tokens: Lengths
    pairs: Lengths

    def holds(self, queries: int, keys: int) -> bool:
        return self.tokens.holds(queries) and self.pairs.holds(queries * keys)

    def as_lengths(self) -> Lengths:
        """Returns the limits on the tokens of a call that has as many keys as queries."""
        above, below = self.pairs
        roots = Lengths(above and math.isqrt(above), below and math.isqrt(below - 1) + 1)
        aboves, belows = ([n for n in both if n is not None] for both in zip(self.tokens, roots, strict=True))
        return Lengths(max(aboves, default=None), min(belows, default=None))


@dataclass(frozen=True)
class Rule:
    """A variant, and where it runs. A selector that is None matches everything."""

    attention: Mapping[str, Any]
    place: Place
    steps: Steps | None = None
    layers: tuple[int, ...] | None = None
    tokens: Lengths | None = None
    transformer: str | None = None
    pairs: Lengths | None = None
    timing: Timing = field(default=None, compare=False)  # It is never written down, so a saved config is not timed.

    @property
    def type(self) -> str:
        return self.attention["type"].strip().lower()

    @property
    def key(self) -> str:
        """Names the rule as its config does: `attention`, `overrides[0]`, `warmup[1]` or `min_tokens`."""
        name, *rest = self.place.path or ("attention",)
        return f"{name}[{rest[0]}]" if rest else str(name)

    @property
    def size(self) -> Size | None:
        """Returns the limits on a call's size, or None if there are none."""
        if self.tokens is None and self.pairs is None:
            return None
        return Size(self.tokens or Lengths(), self.pairs or Lengths())

    @property
    def is_for_all_but_size(self) -> bool:
        """Tells whether the rule selects by nothing but the size, if by that."""
        return self.steps is None and self.layers is None and self.transformer is None

    @property
    def always_holds(self) -> bool:
        """Tells whether the rule matches every call of its layers."""
        return self.steps is None and self.size is None and self.transformer is None

    def holds_at(self, step: Step | None, transformer: str | None) -> bool:
        """Tells whether the rule matches a step and a transformer. It matches none that it needs and is not given."""
        return (self.steps is None or (step is not None and step in self.steps)) and (
            self.transformer is None or self.transformer == transformer
        )

    def holds_for(self, queries: int, keys: int) -> bool:
        return (size := self.size) is None or size.holds(queries, keys)

    def build(self, sizes: Sizes | None = None) -> Attention:
        variant = build_at(self.attention, self.place, sizes)
        variant._timing = self.timing
        return variant

    def identity(self) -> Hashable:
        """Returns a key that rules share if their variants hold the same objects, as aliases and merges make them."""
        return tuple((key, id(value)) for key, value in self.attention.items())


@dataclass(frozen=True)
class Config:
    """The default rule, then the overrides in the order written."""

    rules: tuple[Rule, ...]
    file: Path | None = None  # that it was read from
    weights_id: str | None = None  # of the weights that were saved with it
    fuse_norm_rope: bool = False

    def place_of(self, selector: str) -> Place | None:
        """Returns where the config first uses a selector, or None if it does not."""
        return next((rule.place.parent / selector for rule in self.rules if getattr(rule, selector) is not None), None)

    def is_safe_as_first_step(self) -> bool:
        """Tells whether the config only gives `cluster` a warm-up, so that its first step would do for any other."""
        return self.rules[0].type == "cluster" and all(rule.steps.are_first for rule in self.rules if rule.steps)

    def is_stock(self) -> bool:
        """Tells whether every rule is plain `dense`, which needs no kernel."""
        return all(rule.attention == {"type": "dense"} for rule in self.rules)

    def without(self, selector: str) -> "Config":
        """Returns the config less the rules that use a selector."""
        return replace(self, rules=tuple(rule for rule in self.rules if getattr(rule, selector) is None))

    def for_transformer(self, name: str) -> "Config":
        """Returns the rules of one of a pipeline's transformers, which then no longer need its name."""
        own = (replace(rule, transformer=None) for rule in self.rules if rule.transformer in (None, name))
        return replace(self, rules=tuple(own))

    def by_layer(self, count: int, model: str) -> list[list[Rule]]:
        """Lists the rules that can win in each of `count` layers, strongest first. The last always holds."""
        layers: list[list[Rule]] = [[] for _ in range(count)]
        for rule in self.rules:
            for position, layer in enumerate(rule.layers or ()):
                if not -count <= layer < count:
                    cause = f"{model} has no layer {show(layer)}. Its layers are 0 to {count - 1}, or {-count} to -1."
                    raise (rule.place.parent / "layers" / position).error(cause)
            for layer in range(count) if rule.layers is None else {layer % count for layer in rule.layers}:
                if rule.always_holds:
                    layers[layer].clear()
                layers[layer].append(rule)
        return [rules[::-1] for rules in layers]


def _count(bound: Bound, total: int) -> int:
    """Converts a bound to a count of steps. A share is rounded to the nearest, with halves going up."""
    if isinstance(bound, int):
        return bound
    return (2 * bound.numerator * total + bound.denominator) // (2 * bound.denominator)
