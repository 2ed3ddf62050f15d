"""Compiles each kernel that the ops launch, for WIDTH TARGET SHARED_BYTES, and prints its shared memory.

It is a program of its own because the interpreter, once chosen, replaces the compiler.
"""

import sys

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

    def compile(self, *values, **options):
        arguments = dict(zip(self.arg_names, values))
        fixed = {p.name: arguments[p.name] for p in self.kernel.params if p.is_constexpr or arguments[p.name] is None}
        types = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.bool: "*i1"}
        signature = {
            name: "constexpr" if name in fixed else "i32" if isinstance(value, int) else types[value.dtype]
            for name, value in arguments.items()
        }
        # A real launch marks each pointer as aligned, which lets the compiler stage more in shared memory.
        aligned = {
            (self.arg_names.index(name),): [["tt.divisibility", 16]] for name, kind in signature.items() if "*" in kind
        }
        source = ASTSource(self.kernel, signature, fixed, aligned)
        print(triton.compile(source, GPUTarget("cuda", int(sys.argv[2]), 32), options).metadata.shared)


def main():
    for name in launch.LARGE:
        setattr(kernels, name, Compiler(getattr(kernels, name)))
    launch.runs_on, launch.shared_memory = lambda _: True, lambda _: int(sys.argv[3])
    width = int(sys.argv[1])
    x, mask = torch.zeros(1, 99, width, requires_grad=True), torch.ones(1, 99, dtype=torch.bool)
    centre, q, w = torch.zeros(width), torch.zeros(1, 99, 256, requires_grad=True), torch.zeros(256, 1 + 2 * width)
    fused.given(x, q, centre, None, 2).sum().backward()
    fused.mixture(x, w.requires_grad_(), centre, mask, 2)[0].sum().backward()
    fused.given(x.bfloat16(), q, centre, mask, 1)


if __name__ == "__main__":
    main()
