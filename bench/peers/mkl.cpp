// MKL asks this for its test of whether the processor is Intel's, and gives all others generic
// kernels, without AVX-512. This definition takes the place of MKL 2026's own.
extern "C" auto mkl_serv_get_cpu_true() -> int (*)() {
  return [] { return 1; };
}
