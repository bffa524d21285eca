package device

import "github.com/rdmareactor/rdmareactor/verbs"

// AllocWindow creates a memory window without blocking the loop. Done may run at
// once. The caller must keep a QP on the device until it has.
func (d *Device) AllocWindow(done func(verbs.Window, error)) {
	if async, ok := d.pd.(verbs.AsyncPD); ok {
		async.AllocWindowAsync(done)
		return
	}
	done(d.pd.AllocWindow())
}

// CloseWindow destroys a memory window, on the same terms as AllocWindow.
func (d *Device) CloseWindow(w verbs.Window, done func()) {
	d.hub.closeObject("a memory window", w, done)
}
