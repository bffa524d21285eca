package conn

// warnOnce logs a likely mistake in the program, once for each reactor. It may be called
// anywhere.
func (s *shared) warnOnce(message string, args ...any) {
	_, warned := s.warned.LoadOrStore(message, struct{}{})
	if !warned {
		s.loop.Logger().Warn(message, args...)
	}
}

// setting is a field of Config, and whether it has been given a value.
type setting struct {
	name string
	set  bool
}

// warnOfIgnored is no error, because one Config may serve both ends.
func (s *shared) warnOfIgnored(end string, settings ...setting) {
	for _, field := range settings {
		if field.set {
			s.warnOnce("Config." + field.name + " has no effect on a " + end)
		}
	}
}

func (s *shared) checkDial(c *Config) {
	s.warnOfIgnored("dial",
		setting{"OnRequest", c.OnRequest != nil},
		setting{"MaxConns", c.MaxConns != 0},
		setting{"MaxHandshakes", c.MaxHandshakes != 0},
		setting{"Plain", c.Plain != nil},
		setting{"Spread", len(c.Spread) > 0},
	)
}

func (s *shared) checkListener(c *Config) {
	s.warnOfIgnored("listener",
		setting{"OnDialError", c.OnDialError != nil},
		setting{"Source", c.Source != ""},
		setting{"Backoff", c.Backoff != nil},
		setting{"NoRetry", c.NoRetry},
		setting{"Reconnect", c.Reconnect},
	)
}

func dropMessage(c *Conn, _ Message) {
	c.shared.warnOnce("messages are dropped, because Config.OnMessage is nil", "remote", c.info.Remote)
}
