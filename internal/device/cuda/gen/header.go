package main

import (
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/plait-comm/plait/internal/device"
	"github.com/plait-comm/plait/internal/dtype"
)

type constant struct {
	name  string
	value any
}

var constants = []constant{
	{"MAX_EXPERTS", int32(device.MaxExperts)},
	{"MAX_TOP_K", int32(device.MaxTopK)}, {"MAX_BIASES", int32(device.MaxBiases)},
	{"MAX_FIXED_EXPERTS", int32(device.MaxFixedExperts)}, {"SEND", device.Send}, {"RECEIVE", device.Receive},
	{"COUNT_PITCH", int32(device.CountPitch)}, {"COUNT_RANKS", int32(device.CountRanks)},
	{"MAX_FIXED_COUNTS", int32(device.MaxFixedCounts)}, {"QUANTIZE_CHANNELS", int32(device.QuantizeChannels)},
	{"VECTORS_BYTES", int32(device.VectorsBytes)}, {"STAGE_BYTES", int32(device.StageBytes)}, {"COPY_BYTES", int32(device.CopyBytes)},
	{"COUNT_CHOICES", int32(device.CountChoices)}, {"COUNT_FLAGS", int32(device.CountFlags)},
	{"ACCESS_BLOCK_BYTES", int64(device.AccessBlockBytes)},
	{"FAR_RANK", int32(device.FarRank)}, {"MAX_CARGO", int32(device.MaxCargo)}, {"SHIP_THREADS", int32(device.ShipThreads)},
	{"THREADS", int32(device.BlockThreads)},
	{"POISON", uint64(device.Poison)}, {"PRIVATE", int64(device.Private)},
	{"OP_SIGNAL", device.OpSignal}, {"OP_DISPATCH", device.OpDispatch},
	{"FAIL_POISONED", device.FailPoisoned}, {"FAIL_MISMATCH", device.FailMismatch},
	{"FAIL_CHOICE", device.FailChoice}, {"FAIL_OVERFLOW", device.FailOverflow}, {"FAIL_LANE", device.FailLane},
	{"FAIL_SWAPPED", device.FailSwapped}, {"FAIL_CROWDED", device.FailCrowded},
	{"BF16", dtype.BF16}, {"FP16", dtype.FP16}, {"FLOAT32", dtype.Float32},
	{"FP8_BLOCK", int32(dtype.BlockSize)}, {"SCALE_PLAIN", dtype.ScalePlain}, {"SCALE_UE8M0", dtype.ScaleUE8M0},
}

var structs = []any{
	device.Barrier{}, device.Signal{}, device.Pause{}, device.Route{}, device.Dispatch{}, device.Combine{},
	device.FixedDispatch{}, device.FixedCombine{}, device.Inbox{}, device.Slot{},
	device.SpanDispatch{}, device.SpanCombine{}, device.MaskedDispatch{}, device.MaskedCombine{}, device.CopyMask{},
	device.SmallCollective{}, device.Collective{}, device.Meeting{}, device.LocalSum{},
	device.SpanRoute{}, device.Narrow{}, device.Quantize{}, device.RelayDispatch{}, device.RelayCombine{}, device.Ship{},
	device.Script{}, device.Serve{}, device.GPUFold{}, device.Count{},
}

// header returns the text of args.cuh, given the types that abi.cuh declares.
func header(declared map[reflect.Type]bool) string {
	w := writer{declared: declared}
	w.WriteString(notice + "// Package device documents these.\n#pragma once\n#include <plait/abi.cuh>\n\nusing namespace plait::detail;\n\n")
	w.define(slices.Concat(constants, collectiveConstants, scriptConstants))
	for _, s := range structs {
		w.declare(reflect.TypeOf(s))
	}
	w.WriteString("\n// The bytes of each struct at which the tests' fake driver finds a pointer.\n")
	for _, s := range structs {
		t := reflect.TypeOf(s)
		if offsets := strings.Trim(fmt.Sprint(pointers(t, 0)), "[]"); offsets != "" {
			fmt.Fprintf(&w, "#define POINTERS_OF_%s {%s}\n", t.Name(), strings.ReplaceAll(offsets, " ", ", "))
		}
	}
	return w.String()
}

// pointers returns the offsets of the pointers in a value that lies at some offset.
func pointers(t reflect.Type, at uintptr) (offsets []uintptr) {
	switch t.Kind() {
	case reflect.Pointer, reflect.UnsafePointer:
		return []uintptr{at}
	case reflect.Array:
		for i := range uintptr(t.Len()) {
			offsets = append(offsets, pointers(t.Elem(), at+i*t.Elem().Size())...)
		}
	case reflect.Struct:
		for field := range t.Fields() {
			offsets = append(offsets, pointers(field.Type, at+field.Offset)...)
		}
	}
	return offsets
}

func literal(value any) string {
	if v := reflect.ValueOf(value); v.CanUint() {
		return fmt.Sprintf("%du", v.Uint())
	}
	return fmt.Sprintf("%d", value)
}

type writer struct {
	strings.Builder
	declared map[reflect.Type]bool
}

func (w *writer) define(constants []constant) {
	for _, c := range constants {
		kind := reflect.TypeOf(c.value)
		fmt.Fprintf(w, "constexpr %s = %s(%s);\n", w.declarator(kind, c.name), w.declarator(kind, ""), literal(c.value))
	}
}

// declare writes a struct, after those it is made of.
func (w *writer) declare(t reflect.Type) {
	if w.declared[t] {
		return
	}
	w.declared[t] = true
	var fields strings.Builder
	for field := range t.Fields() {
		fmt.Fprintf(&fields, "  %s;\n", w.declarator(field.Type, snakeCase(field.Name)))
	}
	align := ""
	if t == reflect.TypeFor[device.Slot]() {
		align = "alignas(16) " // so that one instruction loads it
	}
	fmt.Fprintf(w, "\nstruct %[1]s%[2]s {\n%[3]s};\nstatic_assert(sizeof(%[2]s) == %[4]d);\n", align, t.Name(), &fields, t.Size())
}

func (w *writer) declarator(t reflect.Type, name string) string {
	base := t.Kind().String() + "_t"
	switch t.Kind() {
	case reflect.Array:
		return w.declarator(t.Elem(), fmt.Sprintf("%s[%d]", name, t.Len()))
	case reflect.Pointer:
		return w.declarator(t.Elem(), "*"+name)
	case reflect.UnsafePointer:
		return "char *" + name
	case reflect.Bool:
		base = "bool"
	case reflect.Float32:
		base = "float"
	case reflect.Float64:
		base = "double"
	case reflect.Struct:
		w.declare(t)
		base = t.Name()
	}
	return strings.TrimSpace(base + " " + name)
}

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

func snakeCase(name string) string {
	return strings.ToLower(wordStart.ReplaceAllString(name, "${1}_$2"))
}
