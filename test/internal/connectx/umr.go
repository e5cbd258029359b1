package connectx

// The flags and the mask of struct mlx5_wqe_umr_ctrl_seg.
const (
	umrInline    = 1 << 7
	umrCheckFree = 1 << 5
	umrOffset    = 1 << 4
	umrCheckQPN  = 1 << 3

	maskLength = 1 << 0
	maskStart  = 1 << 6
	maskKey    = 1 << 13
	maskQPN    = 1 << 14
	maskAccess = 0xf << 18
	maskFree   = 1 << 29
)

// changeKey carries out a UMR request, which binds or invalidates a window. Its
// control segment, key context and one KLM are those of libmlx5's set_bind_wr.
func (q *qp) changeKey(w *sendWQE) syndrome {
	const controlEnd, contextEnd = 64, 128
	if len(w.bytes) < contextEnd {
		return q.malformed(w, "a UMR request needs 128 bytes")
	}
	control, context, list := w.bytes[16:controlEnd], w.bytes[controlEnd:contextEnd], w.bytes[contextEnd:]
	flags, octowords, mask := control[0], int(be.Uint16(control[4:])), be.Uint64(control[8:])
	switch {
	case flags&umrInline == 0 || flags&^(umrInline|umrCheckFree|umrOffset|umrCheckQPN) != 0:
		return q.malformed(w, "the UMR flags are not those of a bind or an invalidation")
	case mask&^(maskLength|maskStart|maskKey|maskQPN|maskAccess|maskFree) != 0:
		return q.malformed(w, "the UMR mask names fields that a program may not change")
	case !allZero(control[1:4]) || !allZero(control[6:8]) || !allZero(control[16:]):
		return q.malformed(w, "the UMR control segment's offset or reserved bytes are set")
	case octowords*segmentSize > len(list) || (octowords == 0) != (len(list) == 0) || len(list)%blockSize != 0:
		return q.malformed(w, "the KLM list does not have the size that the UMR control segment gives")
	case len(list) > 0 && !allZero(list[segmentSize:]):
		return q.malformed(w, "the KLM list's padding is not zero")
	}
	// Only the index counts: an invalidation zeroes the key's low byte, and
	// libmlx5 names the window by its earlier key at the next bind.
	k := q.ctx.dev.keys[w.immediate>>8]
	if k == nil || k.kind != kindMW || k.pd != q.pd || flags&umrCheckFree != 0 && !k.free || flags&umrCheckQPN != 0 && k.qpn != q.number {
		return errBind
	}
	if mask&maskFree != 0 {
		k.free = context[0]&(1<<6) != 0
	}
	if mask&maskKey != 0 {
		k.key = k.key&^0xff | uint32(context[7])
	}
	if mask&maskQPN != 0 {
		k.qpn = be.Uint32(context[4:]) >> 8
	}
	if mask&maskStart != 0 {
		k.start = be.Uint64(context[16:])
	}
	if mask&maskLength != 0 {
		k.length = be.Uint64(context[24:])
	}
	for i, right := range []access{localWrite, remoteRead, remoteWrite, remoteAtomic} {
		if mask&(1<<(18+i)) != 0 {
			k.access &^= right
			k.access |= right * access(context[2]>>(3+i)&1)
		}
	}
	if len(list) > 0 {
		k.target = dataSegment(list)
	}
	return success
}

// invalidatable returns the window that a peer's send with invalidation names, or nil.
func (q *qp) invalidatable(key uint32) *mkey {
	k := q.ctx.dev.keys[key>>8]
	if k == nil || k.key != key || !k.invalidates || k.free || k.pd != q.pd || k.qpn != anyQP && k.qpn != q.number {
		return nil
	}
	return k
}
