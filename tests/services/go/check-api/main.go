// Checks a collector's OpenAPI document, and its answer to each GET in there against the document. ID fills in {id},
// and JOB does where only a job will do. Prints the paths that it has tried.
//
//	check-api http://127.0.0.1:9470 ID JOB
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"

	"github.com/getkin/kin-openapi/openapi3"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func get(path string) []byte {
	response := must(http.Get(os.Args[1] + "/api/v1" + path))
	defer response.Body.Close()
	return must(io.ReadAll(response.Body))
}

func main() {
	document := must(openapi3.NewLoader().LoadFromData(get("/openapi.json")))
	must(0, document.Validate(context.Background()))
	for path, item := range document.Paths.Map() {
		// Those routes take a token even here. The scenarios of backups read them.
		if item.Get == nil || strings.HasPrefix(path, "/journal") {
			continue
		}
		id := os.Args[2]
		if strings.HasPrefix(path, "/progress/") {
			id = os.Args[3]
		}
		var answer any
		must(0, json.Unmarshal(get(strings.ReplaceAll(path, "{id}", id)), &answer))
		fmt.Println(path)
		must(0, item.Get.Responses.Status(200).Value.Content.Get("application/json").Schema.Value.VisitJSON(answer))
	}
}
