description: Element-wise functions on wide values. Steps, poles, NaN and overflow all occur, and none fails a check.
context: {device_num: 8}
inputs:
  x: {shape: [128, 32], init: {uniform: [-5, 5]}}
  y: {shape: [32, 64], init: {uniform: [-5, 5]}}
  b: {shape: [64, 64], init: {uniform: [-5, 5]}}
layers:
  - {name: h, op: matmul, inputs: [x, y], strategy: [[2, 2], [2, 2]]}
  - {name: act, op: exp, strategy: [[4, 2]]}
  - {name: out, op: matmul, inputs: [act, b], strategy: [[2, 2], [2, 2]]}
matrix:
  layers.act.op: [exp, log, abs, sign, floor, round, ceil, reciprocal, inv, rsqrt, tan, sin, sinh, cosh, log1p, expm1,
                  erf, erfc, zeros_like, ones_like, bessel_i0e, bessel_i1e, atan, atanh, asin, asinh, acosh]
