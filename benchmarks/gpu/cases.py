"""For each remedy: a model of a real size, a card that is too small, and the cures that one would write."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SGD = partial(torch.optim.SGD, lr=0.01)


@dataclass
class Case:
    """A cure takes the case and a copy of its model on the host. It returns a function for one step."""

    text: str
    model: nn.Module
    batch: tuple
    loss: Callable
    card: Callable  # Its bytes, from the step's need and the weights.
    cures: dict
    optimizer: Callable = SGD
    options: dict = field(default_factory=dict)
    steps: int = 16
    has_finders: bool = False


def trained(model):
    return [one for one in model.parameters() if one.requires_grad]


def plain(case, model, loss=None, parts=1):
    optimizer, loss = case.optimizer(trained(model.cuda())), loss or case.loss

    def step(batch):
        for part in zip(*(tensor.tensor_split(parts) for tensor in batch), strict=True):
            (loss(model, part) * (len(part[0]) / len(batch[0]))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _llama(small, layers, width, vocabulary=32_000):
    import transformers

    width, layers, vocabulary = (128, 4, vocabulary // 64) if small else (width, layers, vocabulary)
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, vocab_size=vocabulary, use_cache=False, **sizes
    )
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).train().cpu()


def _texts(model, rows, tokens, small):
    return (torch.randint(model.config.vocab_size, (rows, tokens // 32 if small else tokens), device="cuda"),)


def _next_token(model, batch):
    return model(batch[0], labels=batch[0]).loss


def _in_bf16(loss):
    return torch.autocast("cuda", torch.bfloat16)(loss)


def _resnet(small, rows=256):
    import timm

    rows, pixels = (16, 64) if small else (rows, 224)
    model = timm.create_model("resnet10t" if small else "resnet50", num_classes=100)
    batch = torch.randn(rows, 3, pixels, pixels, device="cuda"), torch.randint(100, (rows,), device="cuda")
    return model, batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])


def _share(share):
    return lambda need, weights: share * need


def split(small):
    model = _llama(small, layers=12, width=1024)
    cures = {f"{parts} micro-batches": partial(plain, parts=parts) for parts in (2, 3, 4, 5, 6, 8)}
    text = "A Llama of 220M parameters under bf16 autocast, on 32 texts of 1,024 tokens."
    return Case(
        text,
        model,
        _texts(model, 32, 1024, small),
        _in_bf16(_next_token),
        _share(0.3),
        cures,
        has_finders=True,
    )


def _checkpointed_stages(case, model, stages):
    for name in ("layer1", "layer2", "layer3", "layer4")[:stages]:
        for block in getattr(model, name):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return plain(case, model)


def checkpointing(small):
    cures = {
        f"`checkpoint` in {stages} stages": partial(_checkpointed_stages, stages=stages)
        for stages in (1, 2, 3, 4)
    }
    text = "ResNet-50 with BatchNorm, on 256 images."
    return Case(text, *_resnet(small), _share(0.6), cures, has_finders=True)


def _chunked_loss(case, model, chunks):
    def of_chunk(hidden, targets):
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="sum")

    @_in_bf16
    def loss(model, batch):
        hidden, targets = model.model(batch[0]).last_hidden_state[0, :-1], batch[0][0, 1:]
        pairs = zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True)
        return sum(checkpoint(of_chunk, *pair, use_reentrant=False) for pair in pairs) / len(targets)

    return plain(case, model, loss)


def chunking(small):
    model = _llama(small, layers=12, width=1024, vocabulary=128_000)
    cures = {f"the loss in {chunks} chunks": partial(_chunked_loss, chunks=chunks) for chunks in (4, 8, 16)}
    text = "A Llama with a vocabulary of 128,000 under bf16 autocast, on one text of 16,384 tokens."
    return Case(text, model, _texts(model, 1, 16384, small), _in_bf16(_next_token), _share(0.5), cures)


def _saving_on_cpu(case, model):
    def loss(model, batch):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return case.loss(model, batch)

    return plain(case, model, loss)


def offload(small):
    text = "ResNet-50 with BatchNorm, on 128 images."
    return Case(text, *_resnet(small, rows=128), _share(0.2), {"`save_on_cpu`": _saving_on_cpu}, steps=10)


def _stepping_on_cpu(case, model):
    masters = [one.detach().pin_memory() for one in trained(model)]
    optimizer, weights = case.optimizer(masters), trained(model.cuda())
    for master in masters:
        master.grad = torch.empty_like(master, pin_memory=True)

    def step(batch):
        case.loss(model, batch).backward()
        torch._foreach_copy_([one.grad for one in masters], [one.grad for one in weights], non_blocking=True)
        torch.cuda.synchronize()
        model.zero_grad()
        optimizer.step()
        torch._foreach_copy_([one.data for one in weights], masters, non_blocking=True)

    return step


def state(small):
    model = _llama(small, layers=12, width=2048)
    text = "A Llama of 750M parameters with fused AdamW, under bf16 autocast, on one text of 1,024 tokens."
    cures, adamw = {"AdamW on the CPU": _stepping_on_cpu}, partial(torch.optim.AdamW, lr=1e-4, fused=True)
    batch = _texts(model, 1, 1024, small)
    return Case(
        text, model, batch, _in_bf16(_next_token), lambda need, weights: 3.2 * weights, cures, adamw, steps=10
    )


class _Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, dtype = base, base.weight.dtype
        self.down = nn.Linear(base.in_features, 16, bias=False, dtype=dtype)
        self.up = nn.Linear(16, base.out_features, bias=False, dtype=dtype)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


class _Streamed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, pinned):
        ctx.pinned = pinned
        return F.linear(hidden, pinned.cuda(non_blocking=True))

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.pinned.cuda(non_blocking=True), None


def _streaming(case, model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
            pinned, layer.weight = layer.weight.detach().pin_memory(), None
            layer.forward = lambda hidden, pinned=pinned: _Streamed.apply(hidden, pinned)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return plain(case, model)


def paging(small):
    model = _llama(small, layers=16, width=4096).to(torch.bfloat16).requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = _Adapted(attention.q_proj), _Adapted(attention.v_proj)
    text = "LoRA on a frozen Llama of 3.5B parameters in bf16, on one text of 2,048 tokens."
    cures = {"checkpointing, and each weight copied for each use": _streaming}
    return Case(
        text,
        model,
        _texts(model, 1, 2048, small),
        _next_token,
        lambda need, weights: weights / 3,
        cures,
        steps=9,
    )


def bf16(small):
    model, batch, loss = _resnet(small)
    cures = {"autocast": partial(plain, loss=_in_bf16(loss))}
    text = 'ResNet-50 on 256 images, with `remedies=["bf16"]`, which changes the result.'
    return Case(text, model, batch, loss, _share(0.65), cures, options={"remedies": ["bf16"]}, steps=8)
