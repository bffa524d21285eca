package conn

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/secure"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Limits of the configuration.
const (
	maxMessageSize = 64 << 20
	maxWindow      = 16384
	maxRetries     = 7
	maxHeartbeat   = time.Hour
	// maxDuration is as good as for ever, and leaves room for sums.
	maxDuration = 20 * 365 * 24 * time.Hour
	// maxRawPrivateData is what the API's 8-bit length can say.
	maxRawPrivateData = 255
)

// settings is a config that has been checked, with its defaults filled in.
type settings struct {
	Config
	connect  connect.Config
	endpoint endpoint.Config
}

// resolve checks a config and fills in its defaults, after which zero means
// none. It shares no memory with the original.
func (c Config) resolve(e *engine.Engine, maxPrivateData int) (*settings, error) {
	c.TypeOfService = cmp.Or(c.TypeOfService, e.Config().TypeOfService)
	var errs []error
	count := func(name string, value *int, byDefault, most int) {
		if *value < 0 || *value > most {
			errs = append(errs, fmt.Errorf("%s is %d; use 1 to %d, or 0 for the default", name, *value, most))
		}
		*value = cmp.Or(*value, byDefault)
	}
	optional := func(name string, value *int, byDefault, most int) {
		if *value < 0 {
			*value = 0
			return
		}
		count(name, value, byDefault, most)
	}
	duration := func(name string, value *time.Duration, byDefault time.Duration) {
		if *value < 0 {
			errs = append(errs, fmt.Errorf("%s is %v; use a positive time, or 0 for the default", name, *value))
		}
		*value = min(cmp.Or(*value, byDefault), maxDuration)
	}
	// A bare number, such as 30, is that many nanoseconds.
	timeout := func(name string, value *time.Duration, byDefault time.Duration) {
		if *value > 0 && *value < time.Millisecond {
			errs = append(errs, fmt.Errorf("%s is %v, which is less than a millisecond; give it a unit, as in %d * time.Second", name, *value, int64(*value)))
		}
		duration(name, value, byDefault)
	}
	alwaysLends := c.ReadThreshold > 0
	const huge = 1 << 30
	count("MaxMessageSize", &c.MaxMessageSize, maxMessageSize, maxMessageSize)
	count("MaxBacklog", &c.MaxBacklog, 4<<20, huge)
	count("MaxRetained", &c.MaxRetained, 4<<20, huge)
	count("MaxWindow", &c.MaxWindow, 256, maxWindow)
	count("MaxConns", &c.MaxConns, huge, huge)
	count("MaxHandshakes", &c.MaxHandshakes, 1024, huge)
	optional("ReadThreshold", &c.ReadThreshold, 64<<10, huge)
	optional("ReadDepth", &c.ReadDepth, 16, 254)
	optional("RetryCount", &c.RetryCount, maxRetries, maxRetries)
	optional("RNRRetryCount", &c.RNRRetryCount, maxRetries, maxRetries)
	timeout("HandshakeTimeout", &c.HandshakeTimeout, 10*time.Second)
	timeout("StallTimeout", &c.StallTimeout, 30*time.Second)
	timeout("CloseTimeout", &c.CloseTimeout, 30*time.Second)
	duration("HealthyAfter", &c.HealthyAfter, 10*time.Second)
	duration("ACKTimeout", &c.ACKTimeout, 0)
	c.HeartbeatTimeout = max(0, cmp.Or(c.HeartbeatTimeout, 15*time.Second))
	t := c.HeartbeatTimeout
	if t != 0 && (t < flow.MinTimeout || t > maxHeartbeat) {
		errs = append(errs, fmt.Errorf("HeartbeatTimeout is %v; use %v to %v, or a negative time for none", t, flow.MinTimeout, maxHeartbeat))
	}
	timeout("Resume", &c.Resume, 0)
	c.BreakTimeout = cmp.Or(c.BreakTimeout, 700*time.Millisecond)
	if c.BreakTimeout < flow.MinTimeout || c.BreakTimeout > time.Minute {
		errs = append(errs, fmt.Errorf("BreakTimeout is %v; use %v to a minute, or 0 for the default", c.BreakTimeout, flow.MinTimeout))
	}
	if c.Raw != nil && (c.TLS != nil || c.Resume > 0) {
		errs = append(errs, errors.New("TLS and Resume need a managed connection, so they do not go with Raw"))
	}
	if c.PortPair < 0 {
		errs = append(errs, fmt.Errorf("PortPair is %d; use a pair's number, from 1, or 0 for any path", c.PortPair))
	}
	if c.Raw != nil && c.PortPair != 0 {
		errs = append(errs, errors.New("a raw connection is never paired, so PortPair does not go with Raw"))
	}
	if c.TLS != nil {
		// Without a Read depth, the device serves no Read that could bypass TLS.
		c.TLS, c.ReadDepth = secure.Prepare(c.TLS), 0
		if c.TLS.MaxVersion != 0 && c.TLS.MaxVersion < c.TLS.MinVersion {
			errs = append(errs, errors.New("TLS.MaxVersion rules out TLS 1.3, which is required"))
		}
	}
	if c.NoRetry && c.Reconnect {
		errs = append(errs, errors.New("NoRetry and Reconnect contradict each other"))
	}
	if slices.Contains(c.Spread, nil) {
		errs = append(errs, errors.New("a reactor in Spread is nil"))
	}
	if c.Raw != nil {
		raw := *c.Raw
		c.Raw = &raw
		count("Raw.ReceiveSize", &raw.ReceiveSize, 4<<10, maxMessageSize)
		count("Raw.ReceiveDepth", &raw.ReceiveDepth, 64, max(1, min(endpoint.MaxRawReceives, huge/max(1, raw.ReceiveSize))))
	}
	errs = append(errs, c.checkPrivateData(c.PrivateData, maxPrivateData))
	c.PrivateData, c.Spread = bytes.Clone(c.PrivateData), slices.Clone(c.Spread)
	return &settings{c, c.connectConfig(), endpoint.Config{
		MaxRetained: c.MaxRetained, ReadThreshold: c.ReadThreshold, HeartbeatTimeout: c.HeartbeatTimeout,
		StallTimeout: c.StallTimeout, AllowMutualPause: c.AllowMutualPause, AlwaysLends: alwaysLends,
		BreakTimeout: c.BreakTimeout, TLS: c.TLS,
	}}, errors.Join(errs...)
}

func (c *Config) connectConfig() connect.Config {
	cfg := connect.Config{
		PrivateData: c.PrivateData, QPConfig: endpoint.QPConfig{MaxWindow: c.MaxWindow, Private: c.PrivateQueue},
		MaxMessageSize: c.MaxMessageSize, ReadDepth: c.ReadDepth, HandshakeTimeout: c.HandshakeTimeout,
		HeartbeatTimeout: c.HeartbeatTimeout, Options: c.idOptions(), RetryCount: uint8(c.RetryCount), RNRRetryCount: uint8(c.RNRRetryCount),
		Source: c.Source, Resolver: c.Resolver, Backoff: c.Backoff, NoRetry: c.NoRetry, Reconnect: c.Reconnect,
		HealthyAfter: c.HealthyAfter, MaxConns: c.MaxConns, MaxHandshakes: c.MaxHandshakes, TLS: c.TLS != nil, Resumable: c.Resume > 0,
	}
	cfg.Immediate = c.Raw != nil && c.Raw.Immediate
	if c.Raw != nil && c.Raw.Scatter != nil {
		cfg.Raw = &endpoint.RawConfig{}
	} else if c.Raw != nil {
		cfg.Raw = &endpoint.RawConfig{Depth: c.Raw.ReceiveDepth, Size: c.Raw.ReceiveSize}
	}
	return cfg
}

func (c *Config) checkPrivateData(data []byte, managedLimit int) error {
	limit := managedLimit
	if c.Raw != nil {
		limit = maxRawPrivateData
	}
	if len(data) > limit {
		return fmt.Errorf("%w: %d bytes, and the handshake has room for %d; send the rest as a message",
			verbs.ErrPrivateDataSize, len(data), limit)
	}
	return nil
}

func (c *Config) idOptions() verbs.IDOptions {
	options := verbs.IDOptions{TypeOfService: c.TypeOfService, PortPair: c.PortPair}
	timeout := cmp.Or(c.ACKTimeout, c.defaultACKTimeout())
	if timeout > 0 {
		const unit = 4096 * time.Nanosecond
		options.ACKTimeout = uint8(min(31, max(1, bits.Len64(uint64((timeout-1)/unit)))))
	}
	return options
}

// defaultACKTimeout keeps a lost packet from looking like a dead peer. Zero leaves it to the
// kernel, which takes 0.5 s, or 2.1 s if it is older. A resumable connection keeps that: a
// false alarm costs it nothing, whereas a device gives up on a link after eight timeouts.
func (c *Config) defaultACKTimeout() time.Duration {
	const longest, anyKernelFits = 512 * time.Millisecond, 4 * time.Second
	if c.Raw != nil || c.HeartbeatTimeout >= anyKernelFits {
		return 0
	}
	return min(c.HeartbeatTimeout/4, longest)
}
