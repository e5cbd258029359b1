package mlx5

// acquire orders the atomic load of a CQE's owner bit before the loads of its other
// fields. amd64 keeps loads from ordinary memory in order. libmlx5 has an LFENCE here,
// and the kernel's driver, with dma_rmb, has no instruction.
func acquire() {}
