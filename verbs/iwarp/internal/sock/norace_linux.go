//go:build !race

package sock

func orderTraffic() {}
