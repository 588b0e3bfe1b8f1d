// Package bench is a contender's side of the harness's protocol, which src/protocol.rs describes.
package bench

import (
	"bufio"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	// Workers is how many keys every contender handles at once.
	Workers = 8
	// Stamp is the annotation that the harness changes, to the time in microseconds.
	Stamp = "example.com/stamp"
)

// Check ends the program on an error.
func Check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

// Must gives the value, or ends the program.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// Config reads only the file that KUBECONFIG names, and turns off the rate limit and gzip, which both cost the client.
func Config() *rest.Config {
	file := Must(clientcmd.LoadFromFile(os.Getenv("KUBECONFIG")))
	config := Must(clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig())
	config.QPS = -1
	config.DisableCompression = true
	return config
}

// Answer replies to each line of standard input, until that ends.
func Answer(reply func() string) {
	for lines := bufio.NewReader(os.Stdin); ; {
		if _, err := lines.ReadString('\n'); err != nil {
			return
		}
		fmt.Println(reply())
	}
}

// Watched lists the namespaces of the "watches" job.
func Watched(count string) (namespaces []string) {
	for number := range Must(strconv.Atoi(count)) {
		namespaces = append(namespaces, fmt.Sprint("watched-", number))
	}
	return namespaces
}

// Leading says, once, that a handler has run.
var Leading = sync.OnceFunc(func() { fmt.Println("leading") })

// Digest sums up a cache.
type Digest struct{ objects, versions, images int }

// Add counts an object, whose images' names have this many bytes.
func (d *Digest) Add(object metav1.Object, images int) {
	d.objects++
	d.versions += Must(strconv.Atoi(object.GetResourceVersion()))
	d.images += images
}

func (d Digest) String() string {
	return fmt.Sprint(d.objects, d.versions, d.images)
}

// Images is the number of bytes in the names of the containers' images.
func Images(pod *corev1.PodSpec) (bytes int) {
	for i := range pod.Containers {
		bytes += len(pod.Containers[i].Image)
	}
	return bytes
}

// Tally prints "handled" when every object has been handled with the same stamp, and keeps the delay of new stamps.
type Tally struct {
	lock    sync.Mutex
	objects int
	started int64
	names   map[string]map[string]bool
	delays  []string
}

// NewTally expects the given number of objects.
func NewTally(objects string) *Tally {
	return &Tally{
		objects: Must(strconv.Atoi(objects)),
		started: time.Now().UnixMicro(),
		names:   map[string]map[string]bool{},
	}
}

// Note records that a handler for object began at start.
func (t *Tally) Note(start time.Time, object metav1.Object) {
	stamp := object.GetAnnotations()[Stamp]
	written, _ := strconv.ParseInt(stamp, 10, 64)
	if written < t.started {
		stamp = ""
	}
	t.lock.Lock()
	defer t.lock.Unlock()
	names := t.names[stamp]
	if names == nil {
		names = map[string]bool{}
		t.names[stamp] = names
		if stamp != "" {
			t.delays = append(t.delays, strconv.FormatInt(start.UnixMicro()-written, 10))
		}
	}
	if !names[object.GetName()] {
		names[object.GetName()] = true
		if len(names) == t.objects {
			fmt.Println("handled")
		}
	}
}

// Delays lists the microseconds from each stamp to the first handler that saw it.
func (t *Tally) Delays() string {
	t.lock.Lock()
	defer t.lock.Unlock()
	return strings.Join(t.delays, " ")
}
