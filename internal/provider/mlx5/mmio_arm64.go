package mlx5

// acquire orders the load of a CQE's owner bit before the loads of its other fields.
func acquire()
