package tracing

import (
	"context"
	"errors"
	"reflect"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
)

// deviceClass is where the kernel's devices are found.
var deviceClass = sysfs.System

// ports reports what the kernel knows of the devices in use. Those figures are the host's,
// so the loops that share a provider share one, or their sum would count each several times.
type ports struct {
	// key is the provider, or nil if that cannot be compared.
	key          metric.MeterProvider
	users        int
	registration metric.Registration
	// devices is a set of names.
	devices sync.Map
}

var sharedPorts = struct {
	sync.Mutex
	of map[metric.MeterProvider]*ports
}{of: map[metric.MeterProvider]*ports{}}

func sharePorts(provider metric.MeterProvider) (*ports, error) {
	sharedPorts.Lock()
	defer sharedPorts.Unlock()
	p := new(ports)
	if reflect.ValueOf(provider).Comparable() {
		p.key = provider
	}
	known := sharedPorts.of[p.key]
	if known != nil {
		known.users++
		return known, nil
	}
	err := p.register(provider.Meter(Scope))
	if err != nil {
		return nil, err
	}
	p.users = 1
	if p.key != nil {
		sharedPorts.of[p.key] = p
	}
	return p, nil
}

func (p *ports) release() {
	sharedPorts.Lock()
	defer sharedPorts.Unlock()
	p.users--
	if p.users == 0 {
		delete(sharedPorts.of, p.key)
		_ = p.registration.Unregister()
	}
}

func (p *ports) register(meter metric.Meter) error {
	counter, counterErr := meter.Int64ObservableCounter("rdma.port.counter",
		metric.WithDescription("The kernel's counters of a port, for every process of the host."))
	numa, numaErr := meter.Int64ObservableGauge("rdma.device.numa_node", metric.WithDescription("The NUMA node that a device is attached to."))
	err := errors.Join(counterErr, numaErr)
	if err != nil {
		return err
	}
	p.registration, err = meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for name := range p.devices.Range {
			device, named := deviceClass.Device(name.(string)), attribute.String("rdma.device", name.(string))
			node, attached := device.NUMANode()
			if attached {
				o.ObserveInt64(numa, int64(node), metric.WithAttributes(named))
			}
			for _, port := range device.Ports() {
				for counted, value := range device.Port(port).Counters() {
					o.ObserveInt64(counter, int64(value),
						metric.WithAttributes(named, attribute.Int("rdma.port", port), attribute.String("rdma.counter.name", counted)))
				}
			}
		}
		return nil
	}, counter, numa)
	return err
}
