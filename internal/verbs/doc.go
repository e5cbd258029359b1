// Package verbs holds what package uverbs shares with the endpoints and the
// connection managers and does not export: lanes, the data path of a QP, what the
// provider says of a device, and the workers for kernel calls that can sleep.
//
// Objects are made and closed through uverbs, never under a lane's lock. [LaneOf],
// [QPOf] and [DeviceOf] then lead from them to this package.
package verbs
