description: GPT-2 small, cut as Megatron cuts it. It loads the model.safetensors of openai-community/gpt2.
context: {mesh: {dp: 1, tp: 1}}
# Batch, time, layers, width, heads, vocabulary and positions.
dims: {B: 2, T: 32, L: 12, D: 768, H: 12, V: 50257, P: 1024}
inputs:
  tokens: {shape: [B, T], dtype: int32, init: {uniform: [0, V]}, layout: [dp, null]}
  # The token that follows each one, or -100 where there is nothing to predict.
  labels: {shape: [B, T], dtype: int32, init: {uniform: [0, V]}, layout: [dp, null]}
params:
  wte.weight: {shape: [V, D], init: &small {normal: [0, 0.02]}, layout: [tp, null]}
  wpe.weight: {shape: [P, D], init: *small, layout: [null, null]}
functions:
  norm:
    args: [x]
    params:
      weight: {shape: [D], init: ones, layout: [null]}
      bias: {shape: [D], init: zeros, layout: [null]}
    layers: [{op: layer_norm, inputs: [x, weight, bias], layout: [dp, null, null]}]
  # The file has these weights as matrices. Shaped by head, they are cut between heads for any tp.
  to_heads:
    args: [x]
    params:
      weight: {shape: [D, 3, H, D//H], reshape: true, init: *small, layout: [null, null, tp, null]}
      bias: {shape: [3, H, D//H], reshape: true, init: zeros, layout: [null, tp, null]}
    layers:
      - {name: product, op: einsum, inputs: [x, weight], equation: "btd,dnhk->btnhk"}
      - {op: add, inputs: [product, bias]}
      - {op: transpose, perm: [0, 2, 3, 1, 4]}
      - {op: split, axis: 1, parts: 3}  # q, k and v, each [B, 1, H, T, D//H]
  from_heads:
    args: [x]
    params:
      weight: {shape: [H, D//H, D], reshape: true, init: *small, layout: [tp, null, null]}
      bias: {shape: [D], init: zeros, layout: [null]}
    layers:
      - {name: product, op: einsum, inputs: [x, weight], equation: "bnhtk,hkd->btd"}
      - {op: add, inputs: [product, bias], layout: [dp, null, null]}
  self_attention:
    args: [x]
    layers:
      - {name: c_attn, op: to_heads, inputs: [x]}
      - {op: attention, inputs: [c_attn.0, c_attn.1, c_attn.2], causal: true}
      - {name: c_proj, op: from_heads}
  widen:
    args: [x]
    params:
      weight: {shape: [D, 4*D], init: *small, layout: [null, tp]}
      bias: {shape: [4*D], init: zeros, layout: [tp]}
    layers: [{op: dense, inputs: [x, weight, bias], layout: [dp, null, tp]}]
  narrow:
    args: [x]
    params:
      weight: {shape: [4*D, D], init: *small, layout: [tp, null]}
      bias: {shape: [D], init: zeros, layout: [null]}
    layers: [{op: dense, inputs: [x, weight, bias], layout: [dp, null, null]}]
  feed_forward:
    args: [x]
    layers:
      - {name: c_fc, op: widen, inputs: [x]}
      - {op: gelu, approximate: tanh}
      - {name: c_proj, op: narrow}
  block:
    args: [x]
    layers:
      - {name: ln_1, op: norm, inputs: [x]}
      - {name: attn, op: self_attention}
      - {name: mid, op: add, inputs: [x, attn]}
      - {name: ln_2, op: norm}
      - {name: mlp, op: feed_forward}
      - {name: out, op: add, inputs: [mid, mlp]}
layers:
  - {name: words, op: gather, inputs: [wte.weight, tokens], layout: [dp, null, null]}
  - {name: places, op: slice, inputs: [wpe.weight], axis: 0, stop: T}
  - {name: embedded, op: add, inputs: [words, places]}
  - {name: h, op: block, repeat: L}
  - {name: ln_f, op: norm}
  - {name: logits, op: matmul, inputs: [ln_f, wte.weight], transpose_b: true, layout: [dp, null, tp]}
  - {name: loss, op: cross_entropy, inputs: [logits, labels], strategy: [[dp, null, tp], [dp, null]]}
outputs: [loss, logits]
grad: {of: [loss]}
