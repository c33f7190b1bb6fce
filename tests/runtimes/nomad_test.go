package runtimes

// startNomadJob runs a server on port 8007 of the machine, and beside it a client that asks the service by name.
func startNomadJob(m machine, conda string) {
	m.sh("mkdir /etc/nomad.d")
	m.write("/etc/nomad.d/nomad.hcl", `data_dir = "/var/lib/nomad"
		disable_update_check = true
		bind_addr = "127.0.0.1"
		advertise {
			http = "127.0.0.1"
			rpc = "127.0.0.1"
			serf = "127.0.0.1"
		}
		client {
			servers = ["127.0.0.1:4647"]
			chroot_env { "/image/bin" = "/bin" }
			cpu_total_compute = 1000
			options = {"fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault"}
		}
		consul {
			auto_advertise = false
			server_auto_join = false
			client_auto_join = false
		}
		plugin "raw_exec" {
			config { enabled = true }
		}`)
	m.write("/job.hcl", `job "shop" {
		group "web" {
			network {
				mode = "cni/cbr0"
				port "web" {
					static = 8007
					to = 8080
				}
			}
			task "web" {
				driver = "raw_exec"
				config {
					command = "busybox"
					args = ["nc", "-ll", "-p", "8080", "-e", "echo", "nomad"]
				}
			}
			task "client" {
				driver = "exec"
				config {
					command = "/bin/sh"
					args = ["-c", "while sleep 0.1; do busybox nc web 80 </dev/null; done"]
				}
			}
		}
	}`)
	m.await("ls /opt/cni/config", "05-twill.conflist")
	// A client that starts before its server has keys waits half a minute to try again.
	m.sh("systemd-run --unit nomad-server %s/bin/nomad agent -config /etc/nomad.d -server -bootstrap-expect 1 -data-dir /var/lib/nomad-server", conda)
	m.await(conda+"/bin/nomad operator root keyring list", "active")
	m.write("/client.hcl", "ports { http = 5656 }")
	m.sh("systemd-run --unit nomad %s/bin/nomad agent -config /etc/nomad.d -config /client.hcl -client", conda)
	m.await(conda+"/bin/nomad node status", "ready")
	m.sh("%s/bin/nomad job run -detach /job.hcl", conda)
}
