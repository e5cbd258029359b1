package verbs

import "github.com/purerdma/purerdma/internal/provider"

// A type of package uverbs embeds one of these under an unexported alias. They
// have no exported method or field, so that adds nothing to its API.
type (
	// LaneRef is embedded in uverbs.CQ.
	LaneRef struct{ lane Lane }
	// QPRef is embedded in uverbs.QP.
	QPRef struct{ qp QP }
	// AHRef is embedded in uverbs.AH.
	AHRef struct{ ah provider.AH }
	// PDRef is embedded in uverbs.PD.
	PDRef struct{ pd PD }
	// DeviceRef is embedded in uverbs.Device.
	DeviceRef struct{ device Device }
)

func (r *LaneRef) innerLane() *Lane       { return &r.lane }
func (r *QPRef) innerQP() *QP             { return &r.qp }
func (r *AHRef) innerAH() *provider.AH    { return &r.ah }
func (r *PDRef) innerPD() *PD             { return &r.pd }
func (r *DeviceRef) innerDevice() *Device { return &r.device }

// LaneOf returns the lane of a *uverbs.CQ.
func LaneOf(cq interface{ innerLane() *Lane }) *Lane { return cq.innerLane() }

// QPOf returns the data path of a *uverbs.QP.
func QPOf(qp interface{ innerQP() *QP }) *QP { return qp.innerQP() }

// AHOf returns what a request needs of a *uverbs.AH.
func AHOf(ah interface{ innerAH() *provider.AH }) *provider.AH { return ah.innerAH() }

// PDOf returns what the endpoints of a *uverbs.PD share.
func PDOf(pd interface{ innerPD() *PD }) *PD { return pd.innerPD() }

// DeviceOf returns what is known of a *uverbs.Device.
func DeviceOf(dev interface{ innerDevice() *Device }) *Device { return dev.innerDevice() }
