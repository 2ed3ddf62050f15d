"""Compiles each kernel that the ops launch, at the widest tile, and prints the target and its shared memory.

It is a program of its own because the interpreter, once chosen, replaces the compiler.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from patchnet.ops import fused, kernels, launch


class Compiler:
    def __init__(self, kernel):
        self.kernel, self.arg_names = kernel, kernel.arg_names

    def __getitem__(self, grid):
        return self.compile

    def compile(self, **arguments):
        options = {name: arguments.pop(name) for name in launch.OPTIONS}
        fixed = {p.name: arguments[p.name] for p in self.kernel.params if p.is_constexpr or arguments[p.name] is None}
        types = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.bool: "*i1"}
        signature = {
            name: "constexpr" if name in fixed else "i32" if isinstance(value, int) else types[value.dtype]
            for name, value in arguments.items()
        }
        for target in (80, 90):
            compiled = triton.compile(ASTSource(self.kernel, signature, fixed), GPUTarget("cuda", target, 32), options)
            print(target, compiled.metadata.shared)


def main():
    for name in ("per_patch", "per_codeword", "input_gradients"):
        setattr(kernels, name, Compiler(getattr(kernels, name)))
    launch.runs_on = lambda _: True
    x, mask = torch.zeros(1, 99, 256, dtype=torch.bfloat16, requires_grad=True), torch.ones(1, 99, dtype=torch.bool)
    centre, q, w = torch.zeros(256), torch.zeros(1, 99, 1024, requires_grad=True), torch.zeros(1024, 256)
    for outputs in (
        fused.given(x, q, centre, mask, 2),
        fused.mixture(x, torch.zeros(1024, requires_grad=True), w, w, centre, mask, 2),
    ):
        sum(output.sum() for output in outputs).backward()
    fused.given(x.float(), q, centre, None, 1)


if __name__ == "__main__":
    main()
