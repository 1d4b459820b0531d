"""The thin vector layer under the kernels. Nothing outside it names an instruction."""
