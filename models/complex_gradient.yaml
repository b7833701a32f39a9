description: A product of complex numbers. Each factor's gradient is the other's conjugate.
dtype: complex64
inputs:
  x: {value: [1+2j]}
  y: {value: [3+4j]}
layers:
  - {name: out, op: mul, inputs: [x, y]}
expect:
  outputs: {out: [-5+10j]}
  grads: {x: [3-4j], y: [1-2j]}
