//! The Debian package, under a real systemd.

use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::Value;

use crate::harness::{Process, Scratch, project, text, wait_until};
use crate::java::Java;
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Java; the_package_runs_as_a_service]
}

/// A new one below the test's own.
pub struct ControlGroup {
    folder: PathBuf,
    /// It has the hierarchy mounted, which the host may not.
    mount: Scratch,
}

impl ControlGroup {
    pub fn new() -> Self {
        let (mount, own) = (Scratch::new(), std::fs::read_to_string("/proc/self/cgroup").unwrap());
        let mounted = procfs::process::Process::myself().unwrap().mountinfo().unwrap();
        let root = match mounted.into_iter().find(|mount| mount.fs_type == "cgroup2") {
            Some(found) => found.mount_point,
            None => mount.shell("mkdir groups; mount -t cgroup2 none groups; realpath groups").trim().into(),
        };
        let own = own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        let folder = root.join(own).join(format!("pltrace-test-{}", fastrand::u64(..)));
        std::fs::create_dir(&folder).unwrap();
        Self { folder, mount }
    }

    pub fn name(&self) -> String {
        let shown = self.command("cat").arg("/proc/self/cgroup").output().unwrap().stdout;
        text(&shown).lines().find_map(|line| line.strip_prefix("0::")).unwrap().into()
    }

    pub fn add(&self, pid: u32) {
        std::fs::write(self.folder.join("cgroup.procs"), pid.to_string()).unwrap();
    }

    pub fn command(&self, program: &str) -> Command {
        let (mut command, members) =
            (Command::new(program), std::fs::File::create(self.folder.join("cgroup.procs")).unwrap());
        // SAFETY: the closure only makes a system call.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, move || {
                std::io::Write::write_all(&mut &members, b"0")
            })
        };
        command
    }
}

impl Drop for ControlGroup {
    fn drop(&mut self) {
        let remove = || {
            Command::new("find")
                .arg(&self.folder)
                .args(["-depth", "-type", "d", "-delete"])
                .output()
                .unwrap()
                .status
                .success()
        };
        // Its processes take a moment to go.
        (0..100)
            .take_while(|_| !remove())
            .for_each(|_| std::thread::sleep(std::time::Duration::from_millis(50)));
        self.mount.shell("! [ -d groups ] || umount groups");
    }
}

/// They end in this order.
struct Machine {
    _holder: Process,
    _group: ControlGroup,
    _root: Scratch,
    systemd: String,
}

impl Machine {
    fn boot(files: &Scratch) -> Self {
        let (group, root) = (ControlGroup::new(), Scratch::new());
        let namespaces =
            ["--pid", "--fork", "--kill-child", "--mount", "--net", "--cgroup", "--uts", "--ipc"];
        let holder = Process::start(
            group
                .command("unshare")
                .args(namespaces)
                .arg(project("tests/live/service/boot.sh"))
                .args([root.path(""), files.path("")]),
        );
        let child = || {
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", holder.pid()))
                .unwrap()
                .trim()
                .to_owned()
        };
        wait_until("systemd runs", || {
            std::fs::read_to_string(format!("/proc/{}/comm", child())).is_ok_and(|name| name == "systemd\n")
        });
        let machine = Self { systemd: child(), _holder: holder, _group: group, _root: root };
        wait_until("it has started", || machine.attempt("systemctl is-active test.target").is_ok());
        machine
    }

    fn attempt(&self, script: &str) -> Result<String, String> {
        let mut command = Command::new("nsenter");
        command
            .args(["--all", "--target", &self.systemd, "sh", "-ec", script])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        let output = command.output().unwrap();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(text(&[output.stdout, output.stderr].concat()))
        }
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.attempt(script).unwrap_or_else(|said| panic!("{script}: {said}"))
    }

    fn violations(&self, spec: &str) -> Vec<Value> {
        let entries =
            self.run(&format!("journalctl --output=json PLTRACE_KIND=violation PLTRACE_SPEC={spec}"));
        entries.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        std::thread::panicking()
            .then(|| eprintln!("{}", self.attempt("journalctl; pltrace status").unwrap_or_else(|said| said)));
        _ = self.attempt("systemctl stop pltrace");
    }
}

fn the_package_runs_as_a_service() {
    let java = Java::with_main(
        17,
        "static boolean pay(long cents) { return true; } public static void main(String[] words) throws Exception { while (pay(7)) Thread.sleep(20); }",
    );
    let files = &java.scratch;
    std::fs::copy(
        std::env::var("PLTRACE_PACKAGE").expect("PLTRACE_PACKAGE names the package"),
        files.path("pltrace.deb"),
    )
    .unwrap();
    let code = "#include <unistd.h>\nPROBED int begin(int step) { USE(step); return step; } int main(void) { if (begin(1)) pause(); }";
    ["bank", "vault"].into_iter().for_each(|name| _ = files.build(name, code, ""));
    let counting =
        "events { begin(step) = { begin(step) } } state { int starts; } rules { begin -> starts++; }";
    files.write("bank.plv", format!(r#"{counting} upon (begin(step)) {{ rules {{ early = begin(step) -> violation("start {{starts}}"), Done; }} }}"#));
    files.write("vault.plv", format!("{counting} conditions {{ systemSide {{ isOdd(int n) = c {{ n % 2 }} }} }} rules {{ begin \\ isOdd(step) -> violation(), deny(0); }}"));
    files.write("till.plv", "events { pay(cents) = { Main.pay(cents) } paid() = { Main.pay(_) uponReturning(_) } } conditions { systemSide { isOdd(int n) = java { n % 2 == 1 } } } rules { pay \\ isOdd(cents) -> violation(), deny(false); }");
    let units = [
        ("bank", "/opt/test/bank".into()),
        ("vault", "/opt/test/vault".into()),
        ("till", format!("{} -cp /opt/test Main", java.arguments("")[0])),
    ];
    for (name, command) in units {
        files.write(
            &format!("{name}.service"),
            format!("[Service]\nExecStart={command}\nUser=nobody\nPrivateTmp=yes\nProtectSystem=strict\n"),
        );
    }
    let configure = |names: &str| {
        let entry = |name| {
            format!(
                "  {name}: {{ file: /opt/test/{name}.plv, target: {{ unit: {name} }}, run_as: daemon }}\n"
            )
        };
        format!(
            "printf 'specs:\n{}' > /etc/pltrace/pltrace.yaml; systemctl reload pltrace",
            String::from_iter(names.split(' ').map(entry))
        )
    };
    let machine = Machine::boot(files);
    let await_state = |spec: &str, state: &str| {
        wait_until(state, || machine.run("pltrace status").contains(&format!("{spec}  {state}")))
    };
    let await_violations =
        |spec: &str, count| wait_until("it is in the journal", || machine.violations(spec).len() == count);

    machine
        .run("cd /opt/test; chmod -R go-w .; cp *.service /etc/systemd/system; dpkg --install pltrace.deb");
    assert_eq!(machine.run("systemctl is-active pltrace; systemctl is-enabled pltrace"), "active\nenabled\n");
    machine.run("cd /usr/share; test -s man/man1/pltrace.1.gz -a -s bash-completion/completions/pltrace; pltrace check --spec pltrace/specs/mail.plv");
    let service = machine.run("systemctl show --property=MainPID,NRestarts pltrace");

    machine.run(&configure("bank"));
    await_state("bank", "watching");
    machine.run("systemctl start bank");
    await_violations("bank", 1);
    let entry = &machine.violations("bank")[0];
    let fields = ["MESSAGE", "PRIORITY", "PLTRACE_RULE", "PLTRACE_INSTANCE", "_SYSTEMD_UNIT"]
        .map(|field| entry[field].as_str().unwrap());
    assert_eq!(
        fields,
        ["violation: bank: start 1 (rule early, step = 1)", "3", "early", r#"{"step":1}"#, "pltrace.service"]
    );

    assert!(machine.attempt(&configure("bank missing")).is_err());
    machine.run(&configure("bank vault till"));
    await_state("vault", "watching");
    await_state("till", "waiting");
    machine.run("systemctl restart bank; systemctl start vault till");
    [("bank", 2), ("vault", 1), ("till", 1)]
        .into_iter()
        .for_each(|(spec, count)| await_violations(spec, count));
    assert!(machine.violations("bank")[1]["MESSAGE"].as_str().unwrap().contains("start 2"));
    wait_until("both were denied", || {
        machine
            .run("systemctl show --value --property=ActiveState,Result vault till")
            .split_whitespace()
            .all(|word| ["inactive", "success"].contains(&word))
    });
    machine.run("systemctl start till");
    await_violations("till", 2);

    let watchdog = || machine.run("systemctl show --value --property=WatchdogTimestampMonotonic pltrace");
    let before = watchdog();
    wait_until("it has told the watchdog", || watchdog() != before);
    assert_eq!(machine.run("systemctl show --property=MainPID,NRestarts pltrace"), service);
    assert_eq!(
        machine.run(
            "cd /var/log/pltrace; stat --format=%a . results.jsonl; grep -c '\"violation\"' results.jsonl"
        ),
        "700\n600\n5\n"
    );

    let monitor =
        "nats: { servers: localhost }\nspecs: { mail: { file: /usr/share/pltrace/specs/mail.plv } }";
    machine.run(&format!("echo '{monitor}' > /etc/pltrace/monitor.yaml; systemctl start pltrace-monitor"));
    await_state("mail, share 0", "waiting");
    machine
        .run("dpkg --purge pltrace; systemctl is-active bank; ! systemctl is-active pltrace pltrace-monitor");
}
