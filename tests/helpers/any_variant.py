"""Builds and probes a variant of any type."""

import torch

import vidattn


def build_any(config, weight=0.0):
    """Builds a variant. One with parameters is built at each call, to fit it, with all of them at `weight`."""
    if config["type"] not in ("sla", "vsa"):
        return vidattn.build(config)

    def call(q, k, v, **options):
        sizes = {"head_dim": v.shape[3]}
        if config["type"] == "vsa":
            sizes, options["hidden_states"] = sizes | {"dim": q.shape[3], "heads": q.shape[2]}, q[:, :, 0]
        layer = vidattn.build(config | sizes).to(q)
        for parameter in layer.parameters():
            torch.nn.init.constant_(parameter, weight)
        return layer(q, k, v, **options)

    return call


def used_keys(layer, q, k):
    """bool [B, H, Sq, Sk]. With one-hot values, the output is the weights."""
    one_hot = torch.eye(k.shape[1]).to(k)[None, :, None].expand(*k.shape[:3], -1)
    return layer(q, k, one_hot).transpose(1, 2) != 0
