"""A stand-in for SGLang Diffusion, with the names and layouts that its host knows. Its ranks are threads."""

import functools
import pkgutil
import sys
import threading
from concurrent import futures
from types import ModuleType, SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from tests.serving.cases import DIM, GRID, HEAD_DIM, HEADS, LAYERS, STEPS, guided, heads, prompt, sdpa

RUNTIME = "sglang.multimodal_gen.runtime"
TEXT = 5
DENSE = SimpleNamespace(is_sparse=False, name="FA")


class Engine:
    """Puts its modules into `sys.modules`. `own_calls` counts what its back end has answered."""

    def __init__(self, monkeypatch, sp=1, ring=1, tp=1, guidance=1):
        self.sp, self.own_calls, self.local, self.hooks = sp, 0, threading.local(), []
        self.barrier, self.sent = threading.Barrier(sp, timeout=120), [None] * sp
        self.loading = threading.Lock()  # Real ranks each have their own modules, which a loader may hook.
        self.arguments = SimpleNamespace(enable_breakable_cuda_graph=False, comfyui_mode=False)
        self.arguments.model_path, self.arguments.model_subfolder = "models/toy", None
        counts = dict(sp=sp, ring_parallel=ring, tp=tp, classifier_free_guidance=guidance)
        names = {f"distributed.parallel_state.get_{kind}_world_size": lambda n=n: n for kind, n in counts.items()}
        for path, value in (names | self._names()).items():
            *modules, name = f"{RUNTIME}.{path}".split(".")
            for depth in range(1, len(modules) + 1):
                if (module := ".".join(modules[:depth])) not in sys.modules:
                    monkeypatch.setitem(sys.modules, module, ModuleType(module))
            setattr(sys.modules[module], name, value)

    def find(self, path):
        return pkgutil.resolve_name(f"{RUNTIME}.{path}")

    def start(self, plug_in):
        plug_in()
        for target, hook in self.hooks:
            owner, name = target.rsplit(".", 1)
            own = getattr(pkgutil.resolve_name(owner), name)
            wrapper = functools.wraps(own)(lambda *args, own=own, hook=hook, **kwargs: hook(own, *args, **kwargs))
            setattr(pkgutil.resolve_name(owner), name, wrapper)

    def on_each_rank(self, function):
        """Returns the first rank's result. If a rank fails, the others stop waiting for it, and its error is raised."""

        def on_rank(rank):
            self.local.rank = rank
            with torch.no_grad():
                return function()

        with futures.ThreadPoolExecutor(self.sp) as pool:
            ranks = [pool.submit(on_rank, rank) for rank in range(self.sp)]
            for rank in futures.as_completed(ranks):
                if error := rank.exception():
                    self.barrier.abort()
                    raise error
        return ranks[0].result()

    def exchanged(self, x):
        self.sent[self.local.rank] = x
        self.barrier.wait()
        parts = [*self.sent]
        self.barrier.wait()
        return parts

    def gathered(self, x, dim=1):
        return torch.cat(self.exchanged(x), dim)

    def share(self, x, dim=1):
        return x.tensor_split(self.sp, dim)[self.local.rank]

    def padded_share(self, x, multiple=1):
        return self.share(F.pad(x, (0, 0, 0, -x.shape[1] % (self.sp * multiple))))

    def own(self, q, k, v, metadata=None):
        self.own_calls += 1
        return sdpa(q, k, v)

    def _names(self):
        engine = self

        class USPAttention(nn.Module):
            head_size, softmax_scale, backend = HEAD_DIM, HEAD_DIM**-0.5, DENSE
            attn_impl = SimpleNamespace(forward=engine.own)

            def forward(self, q, k, v, attn_mask=None, attn_mask_meta=None, seq_lens=None, q_prefix=None):
                return engine.own(q, engine.gathered(k), engine.gathered(v))

            def forward_qk_filled(self, q, k, v):
                return engine.own(q, k, v) if engine.sp == 1 else None

        class ComponentLoader:
            def load(self, component_model_path, server_args, component_name):
                return component_model_path, 0.0

        class PipelineStage:
            def __call__(self, batch, server_args):
                return self.forward(batch)

        class ServerArgs:
            def _breakable_cuda_graph_default(self):
                return True

        def to_heads(x, seq_lens=None, head_dim=2):
            return engine.share(engine.gathered(x), 2)

        def to_tokens(x, seq_lens=None, head_dim=2):
            whole = engine.gathered(x, 2)
            return whole.split(seq_lens, 1)[engine.local.rank] if seq_lens else engine.share(whole)

        def packed(attention, q, k, v, **options):
            return engine.own(q[None], k[None], v[None])[0]

        return {
            "platforms.plugins.plugin_hook": lambda target, type: lambda hook: self.hooks.append((target, hook)),
            "platforms.plugins.HookType": SimpleNamespace(AROUND="around"),
            "layers.attention.layer.USPAttention": USPAttention,
            "loader.component_loaders.component_loader.ComponentLoader": ComponentLoader,
            "pipelines_core.stages.base.PipelineStage": PipelineStage,
            "server_args.server_args.ServerArgs": ServerArgs,
            "managers.forward_context.get_forward_context_or_none": lambda: getattr(self.local, "context", None),
            "distributed.get_local_torch_device": lambda: torch.device("cpu"),
            "distributed.communication_op.sequence_model_parallel_all_gather": self.gathered,
            "layers.usp._usp_input_all_to_all_qkv": lambda q, k, v: [to_heads(x) for x in (q, k, v)],
            "layers.usp._usp_input_all_to_all_varlen": to_heads,
            "layers.usp._usp_output_all_to_all": to_tokens,
            "layers.usp._usp_output_all_to_all_varlen": to_tokens,
            "models.dits.minimax_h3._minimax_h3_bind_attention_backend": lambda attention, dtype: None,
            "models.dits.minimax_h3._minimax_h3_attention_core_impl": packed,
            "models.dits.minimax_h3._minimax_h3_qknorm_rope_pipelined_attention": packed,
        }

    def load(self, family, transformer="transformer", name=None):
        model = type(name or family.name, (family,), {"__module__": f"{RUNTIME}.models"})(self)
        loader = self.find("loader.component_loaders.component_loader.ComponentLoader")()
        with self.loading:
            return loader.load(model, self.arguments, transformer)[0]

    def generate(self, model, x, between=lambda step: None, stage="DenoisingStage", timesteps=STEPS):
        """Runs a request's denoising stage. `between` is called before each forward of its second branch."""
        request = SimpleNamespace(timesteps=torch.zeros(timesteps), enable_sequence_shard=True)

        def forward(x, step, branch):
            if branch:
                between(step)
            self.local.context = SimpleNamespace(current_timestep=step, forward_batch=request)
            return model.on_tokens(x, prompt(branch))

        def denoise(stage, batch):
            return functools.reduce(functools.partial(guided, forward), range(STEPS), x)

        kind = type(stage, (self.find("pipelines_core.stages.base.PipelineStage"),), {"forward": denoise})
        return kind()(request, self.arguments)

    def serve(self, family, x, **options):
        return self.on_each_rank(lambda: self.generate(self.load(family), x, **options))


def _as_latents(x, frames):
    return x.mT.unflatten(2, (frames, GRID.height, GRID.width))


class Toy(nn.Module):
    """`on_tokens` calls `forward` as the family's pipeline does, given and giving the whole sequence."""

    num_attention_heads, hidden_size, patch_size = HEADS, DIM, (1, 1, 1)
    lists, path, grid, tokens = ("blocks",), "attn", GRID, GRID.tokens

    def __init__(self, engine):
        super().__init__()
        self.engine, self.each = engine, [nn.Module() for _ in range(LAYERS)]
        for block in self.each:
            block._project_qkv, block.layer = lambda x: [heads(x)] * 3, self.new_layer()
            first, _, second = self.path.partition(".")
            setattr(block, first, nn.ModuleDict({second: block.layer}) if second else block.layer)
        for number, name in enumerate(self.lists):
            setattr(self, name, nn.ModuleList(self.each[number :: len(self.lists)]))

    def new_layer(self):
        return self.engine.find("layers.attention.layer.USPAttention")()

    def through_blocks(self, x, **options):
        for block in self.each:
            x = x + self.attend(block.layer, *block._project_qkv(x), **options).flatten(2)
        return x

    def attend(self, layer, q, k, v, **options):
        return layer(q, k, v, **options)


class Wan(Toy):
    name, path = "WanTransformer3DModel", "attn1"

    def on_tokens(self, x, text):
        return self(hidden_states=_as_latents(x, GRID.frames), text=text)

    def forward(self, hidden_states, text):
        x = self.engine.padded_share(hidden_states.flatten(2).mT + text)
        return self.engine.gathered(self.through_blocks(x))[:, : self.tokens]

    def attend(self, layer, q, k, v):
        out = layer.forward_qk_filled(q, k, v)
        return layer(q, k, v) if out is None else out


class Hunyuan(Toy):
    """Each rank has some frames, and some of the text behind them."""

    name, lists = "HunyuanVideoTransformer3DModel", ("double_blocks", "single_blocks")
    grid = GRID._replace(frames=4)
    tokens = grid.tokens + TEXT

    def on_tokens(self, x, text):
        video, rest = x.split([self.grid.tokens, TEXT], 1)
        out = self(self.engine.share(_as_latents(video, self.grid.frames), 2), self.engine.share(rest), text)
        size = self.grid.tokens // self.engine.sp
        return torch.cat([self.engine.gathered(out[:, :size]), self.engine.gathered(out[:, size:])], 1)

    def forward(self, hidden_states, rest, text):
        x = torch.cat([hidden_states.flatten(2).mT, rest], 1) + text
        return self.through_blocks(x, seq_lens=self.engine.exchanged(x.shape[1]) if self.engine.sp > 1 else None)


class Hunyuan15(Toy):
    name, lists, tokens = "HunyuanVideo15Transformer3DModel", ("double_blocks",), GRID.tokens + TEXT + 1

    def on_tokens(self, x, text):
        return self(_as_latents(x[:, : GRID.tokens], GRID.frames), x[:, GRID.tokens :], text)

    def forward(self, hidden_states, rest, text):
        x = self.engine.padded_share(torch.cat([hidden_states.flatten(2).mT, rest], 1) + text)
        padding = dict(pad_start=self.tokens, pad_end=self.tokens + 1) if self.engine.sp > 1 else None
        return self.engine.gathered(self.through_blocks(x, attn_mask_meta=padding))[:, : self.tokens]


class Ltx2(Toy):
    name, lists, path = "LTX2VideoTransformer3DModel", ("transformer_blocks",), "attn1.attn"
    hidden_keys = slice(0)  # that the mask hides besides the padding

    def on_tokens(self, x, text):
        frame = GRID.height * GRID.width
        x, mask = (self.engine.padded_share(each, frame) for each in (x, torch.ones_like(x)))
        mask[:, self.hidden_keys] = 0
        sizes = dict(num_frames=x.shape[1] // frame, height=GRID.height, width=GRID.width)
        out = self(x, text, video_self_attention_mask=mask[..., 0].bool(), **sizes)
        return self.engine.gathered(out)[:, : self.tokens]

    def forward(self, hidden_states, text, video_self_attention_mask, **sizes):
        return self.through_blocks(hidden_states + text, attn_mask=video_self_attention_mask)


class MiniMaxH3(Toy):
    name, grid, tokens = "MiniMaxH3DiTModel", GRID._replace(start=TEXT), TEXT + GRID.tokens

    def new_layer(self):
        layer = nn.Module()
        layer.head_dim, layer.softmax_scale, layer._attention_backend_enum = HEAD_DIM, HEAD_DIM**-0.5, DENSE
        layer._attention_impl = SimpleNamespace(forward=self.engine.own)
        return layer

    def on_tokens(self, x, text):
        x = F.pad(x, (0, 0, 0, -self.tokens % 64))
        spans = [dict(start=TEXT, latent_shape=list(GRID[:3]))]
        packing = dict(cu_seqlens_q_host=(0, self.tokens, x.shape[1]), video_spans=spans)
        return self(x=x, text=text, packed_seq_params=packing)[:, : self.tokens]

    def forward(self, **kwargs):
        return self.engine.gathered(self.through_blocks(self.engine.share(kwargs["x"] + kwargs["text"])))

    def attend(self, layer, q, k, v):
        module, arguments = self.engine.find("models.dits.minimax_h3"), (layer, q[0], k[0], v[0])
        out = module._minimax_h3_qknorm_rope_pipelined_attention(*arguments)
        return (module._minimax_h3_attention_core_impl(*arguments) if out is None else out)[None]


FAMILIES = [Wan, Hunyuan, Hunyuan15, Ltx2, MiniMaxH3]
