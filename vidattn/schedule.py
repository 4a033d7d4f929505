"""The one place where a config's rules become variants, and where a call's variant is chosen."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vidattn.config.build import Sizes
from vidattn.config.reader import Source
from vidattn.config.rules import load
from vidattn.config.saved import SavedWeights, weights_beside
from vidattn.config.types import FIRST_STEP, TRANSFORMERS, Config, Rule, Size
from vidattn.core.checks import as_count, as_integer, check_tensor
from vidattn.core.context import CURRENT, Context, Numbers, in_context
from vidattn.core.handles import Handle
from vidattn.core.position import Position, as_position, position_from_shape
from vidattn.core.runs import Runs, Step
from vidattn.core.torch_internals import constant_while_compiling, never_compiled
from vidattn.recording.calls import sees_calls
from vidattn.recording.entries import Label, Site
from vidattn.recording.state import at_site
from vidattn.variants.base import Attention

_MAX_BRANCH = 61  # Compiled code passes the branches as the bits of one integer.


class Choice(NamedTuple):
    """What a layer runs at one step. It holds no step or layer number, which compiled code would guard on."""

    by_size: tuple[tuple[Size, nn.Module], ...]  # Strongest first.
    otherwise: nn.Module

    def variant(self, queries: int, keys: int) -> nn.Module:
        """Returns the variant for a call of this size."""
        for size, variant in self.by_size:
            if size.holds(queries, keys):
                return variant
        return self.otherwise

    def variants(self) -> list[nn.Module]:
        return [*(variant for _, variant in self.by_size), self.otherwise]

    def mapped(self, change: Callable[[nn.Module], nn.Module]) -> "Choice":
        """Returns the choice with `change(variant)` in place of each variant."""
        return Choice(tuple((size, change(variant)) for size, variant in self.by_size), change(self.otherwise))

    def is_settled_from(self, tokens: int) -> bool:
        """Tells whether all self-attention with at least so many tokens has one variant."""
        return all(limit is None or limit < tokens for size, _ in self.by_size for limit in size.as_lengths())


def position_at(layer: int | None, step: Step | None) -> Position:
    """Returns a host's position. `FIRST_STEP` only stands in for a step that is unknown."""
    return Position(layer) if step is None or step == FIRST_STEP else Position(layer, *step)


def position_names(variants: Iterable[nn.Module]) -> frozenset[str]:
    """Returns the fields of `Position` that any of the variants takes."""
    return frozenset(name for variant in variants for name in getattr(variant, "_takes_position", ()))


def attend(
    variant: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    hidden_states: Tensor | None,
    position: Position | None = None,
    /,
    **options: Any,
) -> Tensor:
    """Calls a variant, with the layer's input and position if it takes them.

    The position defaults to the variant's layer in its schedule, and the step of the current context.
    """
    if getattr(variant, "_takes_position", ()):
        if position is None:
            position = position_at(variant._layer_in_schedule, CURRENT.context.step if CURRENT.context else None)
        options |= variant._position_keywords(position)
    if hidden_states is not None and getattr(variant, "_takes_hidden_states", False):
        if isinstance(hidden_states, Tensor) and hidden_states.shape[:1] != q.shape[:1]:
            shapes = f"{list(hidden_states.shape)} and {list(q.shape)}"
            raise ValueError(f"hidden_states and q must have the same batch size, got the shapes {shapes}")
        return variant(q, k, v, hidden_states=hidden_states, **options)
    if getattr(variant, "_needs_hidden_states", False):
        raise TypeError(f"{type(variant).__name__} needs hidden_states, the input of the layer's projections")
    return variant(q, k, v, **options)


def as_step(step: object, total: object, total_name: str) -> Step:
    """Returns step `step` of `total`, or refuses it."""
    found = Step(as_integer("step", step), as_integer(total_name, total))
    if not 0 <= found.number < found.total:
        raise ValueError(f"step must be at least 0 and below {total_name}, got step {step} of {total}")
    return found


def _as_branches(branch: Any) -> tuple[int, ...]:
    """Returns the argument `branch` as one number for each equal part of the batch, or as none."""
    if branch is None:
        return ()
    numbers = tuple([as_integer("branch", x) for x in (branch if isinstance(branch, tuple | list) else (branch,))])
    is_repeated = any(number == other for n, number in enumerate(numbers) for other in numbers[:n])
    if not numbers or is_repeated or not all(0 <= number <= _MAX_BRANCH for number in numbers):
        raise ValueError(
            f"branch must be a number from 0 to {_MAX_BRANCH}, or a different one for each equal part of the batch, "
            f"got {branch!r}"
        )
    return numbers


@constant_while_compiling
def _number_of(name: str) -> int:
    return hash(name)


class LayerSchedule(nn.Module):
    """One layer's variants, as submodules named by type: `bsa_0`, then `bsa_1` if a later rule has a `bsa` too.

    So a rule of another type, such as a dense warm-up, changes no weight's name.
    """

    def __init__(self, rules: Sequence[Rule], sizes: Sizes, layer: int | None = None, runs: Runs | None = None) -> None:
        """Builds the variants of a layer's `rules`, which come strongest first. The layers of a model share `runs`."""
        super().__init__()
        self.rules, self.sizes, self.layer = tuple(rules), dict(sizes), layer
        counts: collections.Counter[str] = collections.Counter()
        names = []
        for rule in reversed(rules):
            kind = rule.type.replace(".", "_")
            names.append(f"{kind}_{counts[kind]}")
            self.add_module(names[-1], rule.build(sizes))
            counts[kind] += 1
        self.names = tuple(reversed(names))  # One for each rule.
        self.config = Config(self.rules[::-1])
        inner = [module for module in self.modules() if isinstance(module, Attention)]
        self.shares = any(variant._shares_choices for variant in inner)
        self.reuses = any(variant._reuses_orders() for variant in inner)
        self.handle = Handle((runs or Runs(), layer or 0))
        self.layer_as_shape = Position(layer).as_shape(["layer"], "cpu")

    def choose(self, step: Step | None, transformer: str | None = None, size: tuple[int, int] | None = None) -> Choice:
        """Returns what runs at a step.

        Given the `size` of a call, its queries and keys, it reads no weaker rule, which compiled code would guard on.
        """
        by_size: list[tuple[Size, nn.Module]] = []
        variants: dict[str, Any] = self._modules  # `getattr` is slower, and this runs for each layer of each forward.
        for rule, name in zip(self.rules, self.names, strict=True):
            if rule.holds_at(step, transformer):
                if (limits := rule.size) is None or (size is not None and limits.holds(*size)):
                    return Choice(tuple(by_size), variants[name])
                by_size.append((limits, variants[name]))
        raise AssertionError("the last rule always holds")

    def site(self, layer: int | None, step: Step | None, transformer: str | None = None) -> Site:
        """Returns what a recording says of this layer's calls at a step. Compiled code must not ask."""
        return Site(layer, step and step.number, functools.partial(self._label, step, transformer))

    def _label(self, step: Step | None, transformer: str | None, queries: int, keys: int) -> Label:
        rule = next(x for x in self.rules if x.holds_at(step, transformer) and x.holds_for(queries, keys))
        return Label(rule.type, rule.key, repr(rule.attention))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        step: int | None = None,
        steps: int | None = None,
        transformer: str | None = None,
        branch: int | Sequence[int] | None = None,
        run: Hashable = None,
        hidden_states: Tensor | None = None,
        _knows_layer: bool = True,
        **options: Any,
    ) -> Tensor:
        """Does what `AttentionSchedule.forward` does, for this layer."""
        check_tensor("q", q, "[B, S, H, D]")
        check_tensor("k", k, "[B, S, H, D]")
        at, branches = _checked_selectors(self.config, step, steps, transformer), _as_branches(branch)
        if branches and len(q) % len(branches):
            raise ValueError(f"branch names {len(branches)} equal parts of the batch, but that has {len(q)} samples")
        if self.reuses and at is None:
            raise TypeError("reuse keeps an order for one video, so it needs the arguments step and steps")
        variant, position = self.choose(at, transformer, (q.shape[1], k.shape[1])).otherwise, None
        if getattr(variant, "_takes_position", ()):
            layer = position_from_shape(self.layer_as_shape).layer if _knows_layer else None
            position = as_position(layer, step, steps)
        arguments = variant, q, k, v, hidden_states, position
        if not sees_calls():
            return self._attend(run, at, branches, *arguments, **options)
        with at_site(self.site(self.layer, at, transformer)):
            return self._attend(run, at, branches, *arguments, **options)

    def _attend(
        self, run: Any, step: Step | None, branches: tuple[int, ...], /, *arguments: Any, **options: Any
    ) -> Tensor:
        if not (self.reuses or (self.shares and branches)):
            return attend(*arguments, **options)
        if not torch.compiler.is_compiling() or not (run is None or isinstance(run, int | str)):
            return self._attend_in_context(run, step, branches, *arguments, **options)
        key = 0 if run is None else run if isinstance(run, int) else _number_of(run)
        bits = sum([2**number for number in branches])
        CURRENT.numbers = Numbers(self.handle.tensor, run is not None, key, *(step or (0, 0)), bits)
        try:
            return attend(*arguments, **options)
        finally:
            CURRENT.numbers = None

    @never_compiled
    def _attend_in_context(
        self, run: Hashable, step: Step | None, branches: tuple[int, ...], /, *arguments: Any, **options: Any
    ) -> Tensor:
        try:
            hash(run)
        except TypeError as error:
            raise TypeError(f"run must be hashable, such as a number or a name: {error}") from None
        runs, layer = self.handle.target
        with in_context(Context(place=runs.place(run, step, layer, branches))):
            return attend(*arguments, **options)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Loads, also by the names that earlier releases wrote, where a variant goes by its place among the rules."""
        parts = [key.removeprefix(prefix).partition(".") for key in state_dict if key.startswith(prefix)]
        numbers = sorted({int(first) for first, _, _ in parts if first.isdecimal()})
        with_weights = [name for name in self.names if getattr(self, name).state_dict()]
        names = dict(enumerate(self.names))
        if len(numbers) == len(with_weights):  # Rules with no weights may have come or gone since.
            names = dict(zip(numbers, with_weights, strict=True))
        for first, _, rest in parts:
            if first.isdecimal() and int(first) in names:
                state_dict[f"{prefix}{names[int(first)]}.{rest}"] = state_dict.pop(f"{prefix}{first}.{rest}")
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _checked_selectors(config: Config, step: int | None, steps: int | None, transformer: str | None) -> Step | None:
    """Refuses a call that leaves out what a rule selects by, and returns its step."""
    if transformer is None:
        _refuse_rule(config, "transformer", "the argument transformer")
    elif transformer not in TRANSFORMERS:
        raise ValueError(f"transformer must be one of {', '.join(TRANSFORMERS)}, got {transformer!r}")
    if step is not None and steps is not None:
        return as_step(step, steps, "steps")
    missing = "arguments step and steps" if step is steps else "argument step" if step is None else "argument steps"
    _refuse_rule(config, "steps", f"the {missing}")
    return None


def _refuse_rule(config: Config, selector: str, missing: str) -> None:
    if (place := config.place_of(selector)) is not None:
        raise place.error(f"this rule needs {missing}, which the call of the schedule did not give")


class AttentionSchedule(nn.Module):
    """Runs the variant that a config asks for, given the layer, the step and the size. It serves any model.

    `schedule[layer]` is a module for that layer alone, whose `forward` takes the same arguments but `layer`.

    Args:
        config: a preset's name, the path of a YAML file, or a mapping with the contents of one. A file that
            `vidattn.save` wrote brings the weights that lie beside it.
        layers: the number of the model's self-attention layers.
        dim: the channels of a layer's input. Only variants with parameters need it, `heads` and `head_dim`.
        transformer: whose weights to load from a saved folder that holds several, such as "transformer_2".

    Raises:
        ConfigError: the config is wrong, or names a layer that the model lacks.
    """

    def __init__(
        self,
        config: Source | Config,
        layers: int,
        *,
        dim: int | None = None,
        heads: int | None = None,
        head_dim: int | None = None,
        transformer: str | None = None,
    ) -> None:
        super().__init__()
        given = {"dim": dim, "heads": heads, "head_dim": head_dim}
        sizes = {name: as_count(name, size) for name, size in given.items() if size is not None}
        self._config = load(config)
        by_layer = self._config.by_layer(as_count("layers", layers), "the model")
        runs = Runs()
        self.layers = nn.ModuleList(LayerSchedule(rules, sizes, n, runs) for n, rules in enumerate(by_layer))
        for layer in self.layers if len(self) > 1 else ():  # A host that cannot number its layers builds one.
            for variant in layer.children():
                variant._layer_in_schedule = layer.layer
        self._layers_differ = len(self) > 1 and bool(self.state_dict() or any(each.reuses for each in self))
        if self.state_dict() and (path := weights_beside(self._config)) is not None:
            self._load(SavedWeights(path), transformer)

    def _load(self, saved: SavedWeights, transformer: str | None) -> None:
        (checkpoint := saved.checkpoint(transformer)).check_layers(len(self))
        for number, layer in enumerate(self):
            for name, variant in layer.named_children():
                if not (wanted := variant.state_dict()):
                    continue
                if (stored := checkpoint.name_for(number, name, variant)) is None:
                    raise checkpoint.lack_error(number, name, wanted)
                variant.load_state_dict(checkpoint.read(number, stored, wanted), strict=False)
        checkpoint.check_pair(self._config)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __getitem__(self, layer: int) -> nn.Module:
        layer = as_integer("layer", layer)
        if not -len(self) <= layer < len(self):
            raise ValueError(f"layer must be 0 to {len(self) - 1}, or {-len(self)} to -1, got {layer}")
        return self.layers[layer]

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layer: int | None = None,
        step: int | None = None,
        steps: int | None = None,
        transformer: str | None = None,
        branch: int | Sequence[int] | None = None,
        run: Hashable = None,
        **options: Any,
    ) -> Tensor:
        """Attends from q `[B, Sq, H, D]` to k and v `[B, Sk, Hkv, D]`, and returns `[B, Sq, H, D]`.

        Args:
            layer: counted from 0 in running order.
            step: the denoising step, counted from 0, of `steps` in all.
            transformer: which of a pipeline's transformers this is, such as "transformer_2".
            branch: the number of this guidance branch within its step, or one for each equal part of the batch.
                Later branches take over the first one's choices. Without it, a call shares nothing.
            run: tells videos, or the windows of one, apart where they take turns. Without it, each thread has one at
                a time. In compiled code, make it an integer: a string compiles again for each value.
            options: the variant's keywords: `grid`, `key_grid`, `key_mask`, `scale`, and `hidden_states`, which only
                the variants that take it get.

        Raises:
            ConfigError: a rule selects by an argument that was left out.
        """
        at = _checked_selectors(self._config, step, steps, transformer)
        options |= {"step": step, "steps": steps, "transformer": transformer, "branch": branch, "run": run}
        if layer is None:
            _refuse_rule(self._config, "layers", "the argument layer")
            if branch is not None and len(self) > 1:
                raise TypeError("branches share their choices layer by layer, so branch needs the argument layer")
            if self._layers_differ:
                raise TypeError("each layer has weights or state of its own here, so the call needs the argument layer")
            options["_knows_layer"] = len(self) == 1
            if sees_calls():  # The first layer serves the call, but it is not that layer's.
                with at_site(next(iter(self)).site(None, at, transformer)):
                    return self[0](q, k, v, **options)
        return self[0 if layer is None else layer](q, k, v, **options)
