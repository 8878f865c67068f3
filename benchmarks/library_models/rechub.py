"""Every model of torch-rechub, at a small size, with the library's own penalty on the embeddings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.library_models.common import DIM, HISTORY, ROWS, VOCABULARY, Batch, Trainable, fit_labels

_LAYERS = {"dims": [16, DIM]}
_TASKS = ["classification", "classification"]
Build = Callable[[Any], nn.Module]


class Features:
    """The library's descriptions of the batch's columns. Each caches its table, so a model needs new ones."""

    def __init__(self) -> None:
        from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature

        def history(name: str, table: str | None, pooling: str = "concat") -> Any:
            return SequenceFeature(name, VOCABULARY, DIM, pooling, shared_with=table, padding_idx=0)

        self.user = [SparseFeature(name, VOCABULARY, DIM) for name in ("user", "shop")]
        self.item = [SparseFeature("item", VOCABULARY, DIM)]
        self.other_item = [SparseFeature("other", VOCABULARY, DIM, shared_with="item")]
        self.sparse = self.user + self.item
        self.dense = [DenseFeature("price")]
        self.all = self.sparse + self.dense
        self.history = [history("seq", "item")]
        self.pooled_user = [*self.user, history("seq", "item", "mean")]
        self.negatives = [history("neg", "item")]
        self.sequences = [history("seq", None), history("pos", "seq"), history("neg", "seq")]
        self.linear = [SparseFeature(name, VOCABULARY, 1) for name in ("user", "shop", "item")]
        self.by_field = [SparseFeature(name, 3 * VOCABULARY, DIM) for name in ("user", "shop", "item")]


def _of_columns() -> dict[str, Build]:
    """Return the models that take a dict of columns."""
    from torch_rechub.models import matching, multi_task, ranking
    from torch_rechub.models.matching import dssm_senet

    def comirec_dr(f: Features) -> nn.Module:
        model = matching.ComirecDR(f.user, f.history, f.item, f.negatives, HISTORY)
        nn.init.normal_(model.capsule.w, std=0.3)  # The library leaves this parameter uninitialised.
        return model

    towers = [_LAYERS, _LAYERS]
    return {
        "AFM": lambda f: ranking.AFM(f.sparse, DIM),
        "AutoInt": lambda f: ranking.AutoInt(f.sparse, f.dense, mlp_params=_LAYERS),
        "BST": lambda f: ranking.BST(f.user, f.history, f.item, _LAYERS, nhead=2),
        "DCN": lambda f: ranking.DCN(f.all, 2, _LAYERS),
        "DCNv2": lambda f: ranking.DCNv2(f.all, 2, _LAYERS),
        "DeepFFM": lambda f: ranking.DeepFFM(f.linear, f.by_field, DIM, _LAYERS),
        "FatDeepFFM": lambda f: ranking.FatDeepFFM(f.linear, f.by_field, DIM, 1, _LAYERS),
        "DeepFM": lambda f: ranking.DeepFM(f.all, f.sparse, _LAYERS),
        "DIEN": lambda f: ranking.DIEN(f.user, f.history, f.negatives, f.item, _LAYERS),
        "DIN": lambda f: ranking.DIN(f.user, f.history, f.item, _LAYERS, _LAYERS),
        "EDCN": lambda f: ranking.EDCN(f.sparse, 2, dict(_LAYERS)),
        "FiBiNet": lambda f: ranking.FiBiNet(f.sparse, _LAYERS),
        "WideDeep": lambda f: ranking.WideDeep(f.dense, f.sparse, _LAYERS),
        "ComirecDR": comirec_dr,
        "ComirecSA": lambda f: matching.ComirecSA(f.user, f.history, f.item, f.negatives),
        "DSSM": lambda f: matching.DSSM(f.pooled_user, f.item, _LAYERS, _LAYERS),
        "DSSM with SENet": lambda f: dssm_senet.DSSM(f.user, f.item + f.other_item, _LAYERS, _LAYERS),
        "FaceBookDSSM": lambda f: matching.FaceBookDSSM(f.user, f.item, f.other_item, _LAYERS, _LAYERS),
        "GRU4Rec": lambda f: matching.GRU4Rec(f.user, f.history, f.item, f.negatives, _LAYERS),
        "MIND": lambda f: matching.MIND(f.user, f.history, f.item, f.negatives, HISTORY),
        "NARM": lambda f: matching.NARM(f.sequences[0], DIM, 0.2, 0.2),
        "SASRec": lambda f: matching.SASRec(f.sequences, HISTORY),
        "SINE": lambda f: matching.SINE(["seq"], ["item"], ["neg"], VOCABULARY, DIM, DIM, 6, 2, HISTORY),
        "STAMP": lambda f: matching.STAMP(f.sequences[0], 0.1, 0.1),
        "YoutubeDNN": lambda f: matching.YoutubeDNN(f.pooled_user, f.item, f.negatives, _LAYERS),
        "YoutubeSBC": lambda f: matching.YoutubeSBC(f.pooled_user, f.item, f.dense, _LAYERS, _LAYERS, ROWS),
        "AITM": lambda f: multi_task.AITM(f.all, 2, _LAYERS, towers),
        "ESMM": lambda f: multi_task.ESMM(f.user, f.item, _LAYERS, _LAYERS),
        "MMOE": lambda f: multi_task.MMOE(f.all, _TASKS, 2, _LAYERS, towers),
        "PLE": lambda f: multi_task.PLE(f.all, _TASKS, 2, 1, 1, _LAYERS, towers),
        "SharedBottom": lambda f: multi_task.SharedBottom(f.all, _TASKS, _LAYERS, towers),
    }


def builders() -> dict[str, Callable[[], Trainable]]:
    from torch_rechub.models import generative

    sizes = {"d_model": DIM, "n_heads": 2, "n_layers": 1, "max_seq_len": HISTORY}

    def hstu() -> Trainable:
        return Trainable(generative.HSTUModel(VOCABULARY, dqk=4, dv=4, **sizes), _next_item_loss)

    def hllm() -> Trainable:
        vectors = torch.randn(VOCABULARY, DIM)
        return Trainable(generative.HLLMModel(vectors, VOCABULARY, **sizes), _next_item_loss)

    def rqvae() -> Trainable:
        model = generative.RQVAEModel(HISTORY, [6, 6], DIM, [16], sk_epsilons=[0.0, 0.0])
        return Trainable(model, _reconstruction_loss)

    def tiger() -> Trainable:
        from transformers import T5Config

        config = T5Config(
            vocab_size=VOCABULARY, d_model=DIM, d_kv=4, d_ff=16, num_layers=1, decoder_start_token_id=0
        )
        return Trainable(generative.TIGERModel(config), _sequence_loss)

    found = {name: functools.partial(_with_columns, build) for name, build in _of_columns().items()}
    return found | {"HSTU": hstu, "HLLM": hllm, "RQVAE": rqvae, "TIGER": tiger}


def _with_columns(build: Build) -> Trainable:
    return Trainable(build(Features()), _loss_of_columns)


def _loss_of_columns(model: Any, batch: Batch) -> Tensor:
    from torch_rechub.basic.loss_func import RegularizationLoss

    result = model(batch)
    loss = RegularizationLoss(embedding_l2=1e-4)(model)
    for each in result if isinstance(result, tuple) else [result]:
        loss = loss + (fit_labels(each.tanh(), batch) if each.dim() else each)
    return loss


def _next_item_loss(model: Any, batch: Batch) -> Tensor:
    scores = model(batch["seq"], batch["neg"] * 600)
    return nn.functional.cross_entropy(scores.flatten(0, 1), batch["pos"].flatten(), ignore_index=0)


def _reconstruction_loss(model: Any, batch: Batch) -> Tensor:
    vectors = batch["seq"] / VOCABULARY
    reconstructed, quantisation_loss, _ = model(vectors)
    return (reconstructed - vectors).square().mean() + quantisation_loss


def _sequence_loss(model: Any, batch: Batch) -> Tensor:
    return model(batch["seq"], attention_mask=batch["seq"] > 0, labels=batch["pos"]).loss
