description: A transformer block with nothing pinned, for auto_parallel to shard.
context: {device_num: 8, parallel_mode: auto_parallel}
dims: {B: 2, T: 16, D: 64, H: 4}
inputs:
  x: {shape: [B, T, D]}
  g: {shape: [B, T, D]}
params:
  ln1.gamma: {shape: [D], init: {normal: [1, 0.1]}}
  ln1.beta: {shape: [D], init: {normal: [0, 0.1]}}
  wq: {shape: [D, D], init: {normal: [0, 0.03]}}
  wk: {shape: [D, D], init: {normal: [0, 0.03]}}
  wv: {shape: [D, D], init: {normal: [0, 0.03]}}
  wo: {shape: [D, D], init: {normal: [0, 0.03]}}
  bo: {shape: [D], init: {normal: [0, 0.1]}}
  ln2.gamma: {shape: [D], init: {normal: [1, 0.1]}}
  ln2.beta: {shape: [D], init: {normal: [0, 0.1]}}
  w1: {shape: [D, 4*D], init: {normal: [0, 0.03]}}
  b1: {shape: [4*D], init: {normal: [0, 0.1]}}
  w2: {shape: [4*D, D], init: {normal: [0, 0.03]}}
  b2: {shape: [D], init: {normal: [0, 0.1]}}
functions:
  heads:
    args: [x, w]
    layers:
      - {op: dense, inputs: [x, w]}
      - {op: reshape, shape: [B, T, H, D//H]}
      - {op: transpose, perm: [0, 2, 1, 3]}
layers:
  - {name: n1, op: layer_norm, inputs: [x, ln1.gamma, ln1.beta]}
  - {name: q, op: heads, inputs: [n1, wq]}
  - {name: k, op: heads, inputs: [n1, wk]}
  - {name: v, op: heads, inputs: [n1, wv]}
  - {op: attention, inputs: [q, k, v], causal: true}
  - {op: transpose, perm: [0, 2, 1, 3]}
  - {name: mixed, op: reshape, shape: [B, T, D]}
  - {name: attended, op: dense, inputs: [mixed, wo, bo]}
  - {name: mid, op: add, inputs: [x, attended]}
  - {name: n2, op: layer_norm, inputs: [mid, ln2.gamma, ln2.beta]}
  - {op: dense, inputs: [n2, w1, b1]}
  - {name: act, op: gelu, approximate: tanh}
  - {name: fed, op: dense, inputs: [act, w2, b2]}
  - {name: out, op: add, inputs: [mid, fed]}
grad: {cotangent: {out: g}}
