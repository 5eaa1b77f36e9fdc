package rpc

import (
	"encoding/json"
	"math"
	"reflect"
	"time"
)

// A Duration is a [time.Duration] whose JSON form is whole microseconds.
type Duration time.Duration

// String formats d as [time.Duration] does.
func (d Duration) String() string { return time.Duration(d).String() }

// MarshalJSON implements [json.Marshaler].
func (d Duration) MarshalJSON() ([]byte, error) {
	return json.Marshal(time.Duration(d).Microseconds())
}

// UnmarshalJSON implements [json.Unmarshaler].
func (d *Duration) UnmarshalJSON(data []byte) error {
	micros := time.Duration(*d).Microseconds()
	if err := json.Unmarshal(data, &micros); err != nil {
		return err
	}
	if micros > math.MaxInt64/1000 || micros < math.MinInt64/1000 {
		return &json.UnmarshalTypeError{Value: "number " + string(data), Type: reflect.TypeFor[Duration]()}
	}
	*d = Duration(micros * 1000)
	return nil
}
