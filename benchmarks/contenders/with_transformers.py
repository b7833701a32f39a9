"""transformers' GPT-2 under torch.compile."""

import torch
import torch.nn.functional as F
from race import Arrays, Step
from transformers import GPT2LMHeadModel

from contenders.with_torch import Tensors, as_step


def gpt2(repository: str, arrays: Arrays) -> Step:
    model = GPT2LMHeadModel.from_pretrained(repository).eval()
    tokens, labels = (torch.tensor(arrays[name], dtype=torch.int64) for name in ("tokens", "labels"))
    params = dict(model.transformer.named_parameters())

    @torch.compile
    def forward(tokens: torch.Tensor, labels: torch.Tensor) -> Tensors:
        logits = model(tokens, use_cache=False).logits
        # Detached, or the backward pass would be handed a cotangent of zeros for the logits.
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits.detach()}

    def compute() -> Tensors:
        model.zero_grad()
        outputs = forward(tokens, labels)
        outputs["loss"].backward()
        return outputs | {f"grad.{name}": param.grad for name, param in params.items()}

    return as_step(compute, "cpu")
