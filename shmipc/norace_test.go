//go:build linux && !race

package shmipc

const raceDetector = false
