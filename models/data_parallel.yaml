description: A classifier with its batch cut over the devices. Each weight's gradient is summed once.
context: {device_num: 4, parallel_mode: data_parallel}
inputs:
  x: {shape: [30, 16]}
  labels: {shape: [30], dtype: int32, init: {uniform: [0, 10]}}
params:
  w1: {shape: [16, 32], init: {normal: [0, 0.2]}}
  w2: {shape: [32, 10], init: {normal: [0, 0.2]}}
layers:
  - {op: dense, inputs: [x, w1]}
  - {name: act, op: relu}
  - {name: logits, op: dense, inputs: [act, w2]}
  - {name: loss, op: cross_entropy, inputs: [logits, labels]}
expect: {max_comm_bytes: 6000}
matrix: {context.device_num: [2, 3, 4, 7]}
