package runtimes

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"twill/internal/lab/labtest"
)

// startCRIPod starts a pod as a kubelet would, through the plugin whose folders are in containerd's config.
func startCRIPod(m machine) {
	t := m.t
	labtest.Contains(t, m.sh("dpkg --verify containerd | grep /etc/ || echo stock; cat /etc/containerd/config.toml"), "stock", `"/usr/lib/cni"`)
	// The test's root may lack the right to shield a process from the OOM killer, which the stock config asks for.
	m.write("/usr/local/sbin/runc", `#!/bin/sh
		[ ! -f config.json ] || sed -i 's/"oomScoreAdj":-[0-9]*/"oomScoreAdj":1000/' config.json
		exec /usr/sbin/runc "$@"`)
	m.sh("chmod +x /usr/local/sbin/runc")
	pause := regexp.MustCompile(`sandbox_image = "(.*)"`).FindStringSubmatch(m.sh("containerd config dump"))[1]
	m.sh("ctr -n k8s.io images import /image.tar; ctr -n k8s.io images tag %s %s", image, pause)
	// The machine's first process is the only child of the one that the lab started.
	first := strings.TrimSpace(labtest.Sh(t, m.Host, fmt.Sprint("pgrep -P ", m.PID())))
	conn, err := grpc.NewClient("unix:///proc/"+first+"/root/run/containerd/containerd.sock", grpc.WithTransportCredentials(insecure.NewCredentials()))
	labtest.Check(t, err)
	defer conn.Close()
	labtest.Eventually(t, func() error {
		status, err := cri.NewImageServiceClient(conn).ImageStatus(t.Context(), &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: pause}})
		if err == nil && status.Image == nil {
			err = errors.New("containerd has not noticed the image")
		}
		return err
	})
	runtime, ctx := cri.NewRuntimeServiceClient(conn), labtest.Context(t)
	pod := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: "web-cri", Namespace: "shop", Uid: "1"}, Hostname: "web-cri",
		PortMappings: []*cri.PortMapping{{HostPort: 8001, ContainerPort: 8080}},
	}
	sandbox, err := runtime.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: pod})
	labtest.Check(t, err)
	container, err := runtime.CreateContainer(ctx, &cri.CreateContainerRequest{PodSandboxId: sandbox.PodSandboxId, SandboxConfig: pod, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "web"}, Image: &cri.ImageSpec{Image: image}, Envs: []*cri.KeyValue{{Key: "NAME", Value: "cri"}},
	}})
	labtest.Check(t, err)
	_, err = runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: container.ContainerId})
	labtest.Check(t, err)
}
