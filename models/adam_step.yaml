# Each run is one step, and the file that it saves is the state for the next:
#   shardlab run adam_step --save state.npz
#   shardlab run adam_step --load state.npz --load gradients.npz --save state.npz
# The gradients have the keys that `shardlab grad --save` gives them.
description: One Adam update, written once and mapped over all the weights. What it saves loads back as its params.
inputs:
  grad.w: {shape: [16, 8]}
  grad.b: {shape: [8]}
  rate: 0.001
  beta1: 0.9
  beta2: 0.999
  epsilon: 1e-8
params:
  w: {shape: [16, 8], init: {normal: [0, 0.1]}}
  b: {shape: [8], init: zeros}
  m.w: {shape: [16, 8], init: zeros}
  m.b: {shape: [8], init: zeros}
  v.w: {shape: [16, 8], init: zeros}
  v.b: {shape: [8], init: zeros}
  steps: {shape: [], init: zeros}
functions:
  average:  # beta * old + (1 - beta) * new
    args: [beta, old, new]
    layers:
      - {name: kept, op: mul, inputs: [old, beta]}
      - {name: rest, op: sub, inputs: [1, beta]}
      - {name: added, op: mul, inputs: [new, rest]}
      - {op: add, inputs: [kept, added]}
  unbiased:  # moment / (1 - beta ** t)
    args: [beta, t, moment]
    layers:
      - {name: decay, op: pow, inputs: [beta, t]}
      - {name: weight, op: sub, inputs: [1, decay]}
      - {op: div, inputs: [moment, weight]}
  adam:
    args: [rate, beta1, beta2, epsilon, t, weight, m, v, gradient]
    layers:
      - {name: squared, op: square, inputs: [gradient]}
      - {name: new_m, op: average, inputs: [beta1, m, gradient]}
      - {name: new_v, op: average, inputs: [beta2, v, squared]}
      - {name: mean, op: unbiased, inputs: [beta1, t, new_m]}
      - {name: variance, op: unbiased, inputs: [beta2, t, new_v]}
      - {name: deviation, op: sqrt}
      - {name: scale, op: add, inputs: [deviation, epsilon]}
      - {name: direction, op: div, inputs: [mean, scale]}
      - {name: change, op: mul, inputs: [direction, rate]}
      - {name: new_weight, op: sub, inputs: [weight, change]}
    returns: [new_weight, new_m, new_v]
layers:
  - {name: t, op: add, inputs: [steps, 1]}
  - {name: update, op: partial, fn: adam, inputs: [rate, beta1, beta2, epsilon, t]}
  - {name: new, op: hyper_map, fn: update, inputs: [[w, b], [m.w, m.b], [v.w, v.b], [grad.w, grad.b]]}
outputs: {w: new.0.0, m.w: new.0.1, v.w: new.0.2, b: new.1.0, m.b: new.1.1, v.b: new.1.2, steps: t}
