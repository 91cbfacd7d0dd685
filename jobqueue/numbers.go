package jobqueue

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"reflect"
	"strconv"
)

const (
	// safeDigits is how many digits a float64 always keeps.
	safeDigits = 15
	// From firstExponential on a float64 is written with an exponent, so nobody takes it for an exact integer.
	firstExponential = 1e21
	// maxDepth is that of encoding/json. It ends the search in a cycle that an UnmarshalJSON has made.
	maxDepth = 10_000
)

// decodeExactly is json.Unmarshal for the text of a jsonb value. It refuses to round a number into a float64,
// which is also what `any` makes of one. A number that lands in another type, or nowhere, may have any length.
func decodeExactly(text []byte, into any) error {
	if err := json.Unmarshal(text, into); err != nil || !hasLongNumber(text) {
		return err
	}
	rounded := map[float64]json.Number{}
	tokens := json.NewDecoder(bytes.NewReader(text))
	tokens.UseNumber()
	for token, err := tokens.Token(); err == nil; token, err = tokens.Token() {
		if number, ok := token.(json.Number); ok && len(number) > safeDigits {
			if float, exact := toFloat(number); !exact {
				rounded[float] = number
			}
		}
	}
	if number := findFloat(reflect.ValueOf(into), rounded, maxDepth); number != "" {
		return fmt.Errorf("a float64 would round the number %.80s: use an int64, a json.Number or a decimal type", number)
	}
	return nil
}

// hasLongNumber may also be true for digits in a string. jsonb writes no exponents.
func hasLongNumber(text []byte) bool {
	run := 0
	for _, c := range text {
		run++
		if c != '.' && (c < '0' || c > '9') {
			run = 0
		}
		if run > safeDigits {
			return true
		}
	}
	return false
}

// toFloat reports whether the float would be written as the same number and, for an integer such as an id, also converts to it.
func toFloat(number json.Number) (float float64, exact bool) {
	float, err := number.Float64()
	given, valid := new(big.Rat).SetString(string(number))
	if err != nil || !valid {
		return float, false
	}
	if given.IsInt() && math.Abs(float) < firstExponential && given.Cmp(new(big.Rat).SetFloat64(float)) != 0 {
		return float, false
	}
	written, _ := new(big.Rat).SetString(strconv.FormatFloat(float, 'g', -1, 64))
	return float, given.Cmp(written) == 0
}

// findFloat returns the number behind the first float in v that is among rounded, or "".
func findFloat(v reflect.Value, rounded map[float64]json.Number, depth int) (number json.Number) {
	if len(rounded) == 0 || depth == 0 {
		return ""
	}
	switch v.Kind() {
	case reflect.Float64:
		return rounded[v.Float()]
	case reflect.Pointer, reflect.Interface:
		return findFloat(v.Elem(), rounded, depth-1)
	case reflect.Struct:
		for i := 0; i < v.NumField() && number == ""; i++ {
			if field := v.Type().Field(i); field.IsExported() || field.Anonymous {
				number = findFloat(v.Field(i), rounded, depth-1)
			}
		}
	case reflect.Slice, reflect.Array:
		for i := 0; i < v.Len() && number == ""; i++ {
			number = findFloat(v.Index(i), rounded, depth-1)
		}
	case reflect.Map:
		for entries := v.MapRange(); number == "" && entries.Next(); {
			number = findFloat(entries.Value(), rounded, depth-1)
		}
	}
	return number
}
