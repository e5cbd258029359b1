package connectx

import (
	"reflect"

	"golang.org/x/sys/unix"
)

func (x *context) trace(e Event) {
	if x.m.tracing {
		e.Context = x.id
		x.m.events = append(x.m.events, e)
	}
}

func (c *call) trace(errno unix.Errno) {
	if !c.m.tracing {
		return
	}
	e := Event{Kind: EventCommand, Name: string(c.name), Route: c.route, Errno: int(errno), Attrs: map[string]uint64{}, Data: c.driverIn, Out: c.driverAnswer}
	if c.ctx != nil {
		e.Context = c.ctx.id
	}
	flatten(e.Attrs, "", reflect.ValueOf(c.request))
	if errno == 0 {
		flatten(e.Attrs, "Resp", reflect.ValueOf(c.response))
	}
	c.m.events = append(c.m.events, e)
}

// flatten enters the integers of a structure by their paths, and a GID as two halves.
func flatten(into map[string]uint64, name string, v reflect.Value) {
	v = reflect.Indirect(v)
	switch {
	case !v.IsValid():
	case v.CanUint():
		into[name] = v.Uint()
	case v.CanInt():
		into[name] = uint64(v.Int())
	case v.Type() == reflect.TypeFor[gid]():
		g := v.Interface().(gid)
		into[name+".High"], into[name+".Low"] = be.Uint64(g[:]), be.Uint64(g[8:])
	case v.Kind() == reflect.Struct:
		if name != "" {
			name += "."
		}
		for field, value := range v.Fields() {
			if field.IsExported() {
				flatten(into, name+field.Name, value)
			}
		}
	}
}

func (x *context) traceRecord(r *record, kind Kind, number uint32, words uint64) {
	if !x.m.tracing {
		return
	}
	var now [2]uint32
	var data []byte
	for word := range words {
		now[word], _ = r.load(word)
		data = be.AppendUint32(data, now[word])
	}
	if take(&r.traced, now) != now {
		x.trace(Event{Kind: EventRecord, Name: string(kind), Number: number, Data: data})
	}
}
