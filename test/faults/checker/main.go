// Checker has Porcupine decide whether the history of some registers is linearizable.
//
// It reads a JSON array of operations, and prints the name of each register whose
// history is not.  Registers start at zero.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

const deadline = 5 * time.Minute

// An operation finds a value, stores one, or does both in one step.
type operation struct {
	Register   string
	Start, End int64
	Found      *int64
	Stored     *int64
}

var register = porcupine.Model{
	Init: func() interface{} { return int64(0) },
	Step: func(state, input, _ interface{}) (bool, interface{}) {
		op := input.(operation)
		if op.Found != nil && *op.Found != state.(int64) {
			return false, state
		}
		if op.Stored != nil {
			return true, *op.Stored
		}
		return true, state
	},
}

func main() {
	var operations []operation
	if err := json.NewDecoder(os.Stdin).Decode(&operations); err != nil {
		log.Fatal(err)
	}

	histories := map[string][]porcupine.Operation{}
	for _, op := range operations {
		histories[op.Register] = append(histories[op.Register],
			porcupine.Operation{Input: op, Call: op.Start, Return: op.End})
	}
	for name, history := range histories {
		switch porcupine.CheckOperationsTimeout(register, history, deadline) {
		case porcupine.Illegal:
			fmt.Println(name)
		case porcupine.Unknown:
			log.Fatalf("no verdict on register %s within %v", name, deadline)
		}
	}
}
