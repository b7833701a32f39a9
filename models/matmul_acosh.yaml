description: Sharded matmuls around acosh, with a strategy spelt as a Python tuple.
context: {device_num: 8}
inputs:
  x: {shape: [128, 32], init: {uniform: [1, 5]}}
  y: {shape: [32, 64], init: {uniform: [1, 5]}}
  b: {shape: [64, 64], init: {uniform: [1, 5]}}
layers:
  - {name: h, op: matmul, inputs: [x, y], strategy: [[2, 2], [2, 2]]}
  - {name: act, op: acosh, strategy: "((4, 2),)"}
  - {name: out, op: matmul, inputs: [act, b], strategy: [[2, 2], [2, 2]]}
expect: {finite: true}
