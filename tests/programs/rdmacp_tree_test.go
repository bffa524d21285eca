//go:build linux && !rdmavm

package programs

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

var realTree = flag.String("tree", "src/cmd/go", "the folder of GOROOT that rdmacp copies while it keeps being killed")

func writeSparse(t *testing.T, path string) {
	f, err := os.Create(path)
	bed.Must(t, err)
	defer f.Close()
	for _, offset := range []int64{1 << 20, 9<<20 + 5} {
		_, err = f.WriteAt(bed.Payload(1, 9000), offset)
		bed.Must(t, err)
	}
	bed.Must(t, f.Truncate(24<<20))
}

func blocksOf(t *testing.T, path string) int64 {
	var stat syscall.Stat_t
	bed.Must(t, syscall.Stat(path, &stat))
	return stat.Blocks
}

// describeTree says for each path what cp -a would keep of it, but for owners and their bits.
func describeTree(t *testing.T, root string) map[string]string {
	t.Helper()
	all, firstNames := map[string]string{}, map[uint64]string{}
	bed.Must(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		bed.Must(t, err)
		name, inode := strings.TrimPrefix(path, root), info.Sys().(*syscall.Stat_t).Ino
		target, _ := os.Readlink(path)
		all[name] = fmt.Sprint(info.Mode()&^(fs.ModeSetuid|fs.ModeSetgid), info.ModTime().UnixNano(), target, firstNames[inode])
		if info.Mode().IsRegular() {
			all[name] += checksum(t, path)
			firstNames[inode] = name
		}
		return nil
	}))
	return all
}

func sameTree(t *testing.T, source, out string) {
	t.Helper()
	want, got := describeTree(t, source), describeTree(t, out)
	both := maps.Clone(want)
	maps.Copy(both, got)
	for name := range both {
		if got[name] != want[name] {
			t.Fatalf("%q is %q; want %q", name, got[name], want[name])
		}
	}
}

// inFolder runs a script, and lets the test's end remove the folders that it makes read-only.
func inFolder(t *testing.T, folder, script string) {
	t.Helper()
	p := process.New(t, "sh", "-ec", script)
	p.Cmd.Dir = folder
	p.Start().Succeeds()
	t.Cleanup(func() { _ = exec.Command("chmod", "-R", "u+rwx", folder).Run() })
}

func TestRdmacpCopiesATree(t *testing.T) {
	top := t.TempDir()
	source, out := top+"/model", top+"/out"
	inFolder(t, top, `mkdir -p model/empty model/a/b model/locked; cd model
		: >nothing; echo one >a/b/one; echo two >two; echo program >program; echo kept >locked/file
		echo odd >"$(printf 'line\nend \377')"; echo long >`+strings.Repeat("n", 255)+`
		ln -s a/b/one link; ln -s ../missing a/dangling; ln -s a folderlink; ln a/b/one hard; mkfifo pipe
		chmod 6751 program; chmod 400 locked/file; chmod 555 locked; chmod 1777 empty
		touch -h -d '2001-02-03 04:05:06.789' link two a empty`)
	writeSparse(t, source+"/sparse")
	bed.Must(t, os.WriteFile(source+"/large", bed.Payload(1, 5<<20+1), 0o640))
	_, addrs := rdmacpServe(t, source)
	process.Contains(t, rdmacpGet(t, addrs, "model", out).Succeeds(), "9 files fetched, 0 already")
	sameTree(t, source, out)
	info, err := os.Stat(out + "/program")
	bed.Must(t, err)
	if info.Mode() != 0o751 || blocksOf(t, out+"/sparse") > 2*blocksOf(t, source+"/sparse") {
		t.Errorf("the program has mode %v, and the sparse file %d blocks", info.Mode(), blocksOf(t, out+"/sparse"))
	}
	process.Contains(t, rdmacpGet(t, addrs, "model", out).Succeeds(), "total: 0 bytes", "0 files fetched, 9 already")

	// The first has its old size and time, and the hole in the last has been written to.
	inFolder(t, out, `echo 2wo >two; touch -r ../model/two two; chmod 600 large; rm link; mkdir link
		printf x | dd of=sparse bs=1 seek=5000000 conv=notrunc`)
	process.Contains(t, rdmacpGet(t, addrs, "model/", out).Succeeds(), "2 files fetched, 7 already")
	sameTree(t, source, out)

	rdmacpGet(t, addrs, "model/a", top+"/new/").Succeeds()
	rdmacpGet(t, addrs, "folderlink", top+"/short").Succeeds()
	sameTree(t, source+"/a", top+"/new/a")
	sameTree(t, source+"/a", top+"/short")
	rdmacpGet(t, addrs, "model", "-").Fails(2, "is a folder")

	listed := commandOf(t, rdmacpWords(t, "ls", addrs)).Start().Succeeds()
	process.Contains(t, listed, "-rw-r-----        5242881 ", "2001-02-03 04:05:06 model/link -> a/b/one\n", `"model/line\nend \xff"`, " model/empty\n")
	if strings.Count(commandOf(t, rdmacpWords(t, "ls", addrs, "model/a/b")).Start().Succeeds(), "\n") != 2 {
		t.Error("a folder and its file are not two lines")
	}
}

func TestRdmacpStaysWithinBothFolders(t *testing.T) {
	top := t.TempDir()
	inFolder(t, top, `mkdir -p model/sub outside out; echo secret >outside/secret; echo secret >model/same
		echo new >model/sub/secret; echo new >model/file; chmod 600 model/same
		ln -s ../outside model/relative; ln -s "$PWD/outside/secret" model/absolute
		ln -s ../outside out/sub; ln -s ../outside/secret out/file; ln outside/secret out/same`)
	bed.Must(t, os.Symlink("../outside/secret", partOf(top+"/out/file")))
	before := describeTree(t, top+"/outside")
	_, addrs := rdmacpServe(t, top+"/model")
	for _, name := range []string{"../outside/secret", "model/../../outside", "model/relative/secret", "relative", "model/absolute", ".."} {
		rdmacpGet(t, addrs, name, top+"/stolen").Fails(1, "escapes")
		commandOf(t, rdmacpWords(t, "ls", addrs, name)).Start().Fails(1, "escapes")
	}
	rdmacpGet(t, addrs, "model", top+"/out").Succeeds()
	sameTree(t, top+"/model", top+"/out")
	if !maps.Equal(before, describeTree(t, top+"/outside")) {
		t.Error("the copy has changed a file outside its folder")
	}
}

func TestRdmacpReportsWhatItCannotCopy(t *testing.T) {
	source, out := filepath.Dir(newFile(t, "file", 10)), newOut(t)
	bed.Must(t, syscall.Mknod(source+"/socket", syscall.S_IFSOCK|0o600, 0))
	_, addrs := rdmacpServe(t, source)
	rdmacpGet(t, addrs, ".", out).Fails(1, "socket: sockets and devices are not copied", "1 of the folder's entries")
	sameContent(t, source+"/file", out+"/file")
}

func TestRdmacpIsKilledWhileItCopiesARealTree(t *testing.T) {
	goroot := strings.TrimSpace(process.New(t, "go", "env", "GOROOT").Start().Succeeds())
	source, err := filepath.EvalSymlinks(filepath.Join(goroot, *realTree))
	bed.Must(t, err)
	out, random := newOut(t), rand.New(rand.NewPCG(1, 2))
	inFolder(t, filepath.Dir(out), ":")
	var files []string
	bed.Must(t, filepath.WalkDir(source, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			files = append(files, out+strings.TrimPrefix(path, source))
		}
		return err
	}))
	server, addrs := rdmacpServe(t, source)
	const kills = 6
	for i := range kills {
		p, awaited := rdmacpGet(t, addrs, "-timeout", "200ms", ".", out), files[(i*len(files)+random.IntN(len(files)))/kills]
		for !p.Exited() && syscall.Access(awaited, 0) != nil {
			time.Sleep(100 * time.Microsecond)
		}
		if i%3 == 1 {
			server.Signal(syscall.SIGKILL)
			server, addrs = rdmacpServe(t, source)
		} else {
			_ = p.Cmd.Process.Kill()
		}
		bed.Until(t, "the client has ended", p.Exited)
	}
	t.Log(rdmacpGet(t, addrs, ".", out).Succeeds())
	sameTree(t, source, out)
}

// pemFlags writes a certificate and its key, and returns their flags and the first's path.
func pemFlags(t *testing.T, certificate tls.Certificate) (flags []string, path string) {
	key, err := x509.MarshalPKCS8PrivateKey(certificate.PrivateKey)
	bed.Must(t, err)
	path = newOut(t)
	bed.Must(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Certificate[0]}), 0o600))
	bed.Must(t, os.WriteFile(path+".key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	return []string{"-cert", path, "-key", path + ".key"}, path
}

func TestRdmacpWithTLS(t *testing.T) {
	ours, theirs := bed.MutualTLS(t, "127.0.0.1")
	stranger, _ := bed.Certificate(t, "stranger")
	asClient, clientCA := pemFlags(t, ours.Certificates[0])
	asServer, serverCA := pemFlags(t, theirs.Certificates[0])
	asStranger, strangerCA := pemFlags(t, stranger)
	file := newFile(t, "file", 3<<20)
	fetches := func(addrs string, flags ...string) {
		out := newOut(t)
		copies(t, rdmacpGet(t, addrs, append(flags, "file", out)...), file, out)
	}
	isRefused := func(addrs string, flags ...string) {
		out := newOut(t)
		rdmacpGet(t, addrs, append(flags, "file", out)...).Fails(1, "check -cert, -key and -ca")
		leaves(t, out)
	}
	_, addrs := rdmacpServe(t, append(asServer, file)...)
	fetches(addrs, "-ca", serverCA)
	isRefused(addrs)
	isRefused(addrs, "-ca", strangerCA)

	_, addrs = rdmacpServe(t, append(asServer, "-ca", clientCA, file)...)
	fetches(addrs, append(asClient, "-ca", serverCA)...)
	isRefused(addrs, "-ca", serverCA)
	isRefused(addrs, append(asStranger, "-ca", serverCA)...)
	rdmacpGet(t, addrs, "-ca", file, "file", "-").Fails(1, "no PEM certificate")
	commandOf(t, rdmacpWords(t, "serve", "127.0.0.1:0", "-ca", clientCA, file)).Start().Fails(2, "-cert")
}
