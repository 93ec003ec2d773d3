//! Which of an executable's processes count.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{FileIdentity, Process, Roles};

/// The options of `java` whose value is the next word.
const OPTIONS_WITH_VALUES: [&str; 15] = [
    "-cp",
    "-classpath",
    "--class-path",
    "-p",
    "--module-path",
    "--upgrade-module-path",
    "--add-modules",
    "--limit-modules",
    "--add-reads",
    "--add-exports",
    "--add-opens",
    "--patch-module",
    "--enable-native-access",
    "--source",
    "--describe-module",
];

#[derive(Clone, Default, PartialEq)]
pub struct Admission {
    pub user: Option<u32>,
    pub group: Option<Group>,
    pub main_class: Option<String>,
}

/// A control group, with those below it.
#[derive(Clone, PartialEq)]
pub enum Group {
    /// One of the system's, in whichever slice.
    Unit(String),
    Path(PathBuf),
}

/// A target that stands for the processes of a file.
#[derive(Clone)]
pub struct Executable {
    pub file: FileIdentity,
    pub role: Roles,
    pub admission: Admission,
}

impl Executable {
    pub fn is_run_by(&self, pid: u32) -> bool {
        Process::runs(pid, self.file) && self.admission.admits(pid)
    }
}

impl Admission {
    /// Whether any local user can start a process that counts.
    pub fn is_open(&self) -> bool {
        self.user.is_none() && self.group.is_none()
    }

    /// As far as that is known while a thread is held at its `exec`.
    pub fn admits_start(&self, thread: u32) -> bool {
        let is_in = |group: &Group| {
            let all = procfs::process::Process::new(thread as i32).and_then(|process| process.cgroups());
            let mut own = all
                .into_iter()
                .flatten()
                .filter(|own| own.hierarchy == 0 || own.controllers == ["name=systemd"]);
            own.any(|own| group.contains(own.pathname.as_ref()))
        };
        self.group.as_ref().is_none_or(is_in) && Process::is_of(thread, self.user)
    }

    pub fn admits(&self, pid: u32) -> bool {
        let runs = |wanted: &String| {
            let words = procfs::process::Process::new(pid as i32)
                .and_then(|process| process.cmdline())
                .unwrap_or_default();
            words.first().is_some_and(|program| crate::java::is_launcher(program.as_ref()))
                && main_of(&words[1..])
                    .is_some_and(|main| main == wanted || Path::new(main).ends_with(wanted))
        };
        self.main_class.as_ref().is_none_or(runs) && self.admits_start(pid)
    }
}

impl Group {
    fn contains(&self, path: &Path) -> bool {
        match self {
            Self::Path(own) => path.starts_with(own),
            // A user can give one of their own units the same name, but that lies inside a service.
            Self::Unit(name) => {
                let mut parts = path.iter().skip(1).filter_map(OsStr::to_str);
                parts.find(|part| part == name || !part.ends_with(".slice")) == Some(name)
            }
        }
    }
}

/// The class, the jar or the `module/class` among the arguments of `java`.
fn main_of(arguments: &[String]) -> Option<&str> {
    let mut words = arguments.iter().map(String::as_str);
    loop {
        match words.next()? {
            word if OPTIONS_WITH_VALUES.contains(&word) => _ = words.next(),
            word if let Some(main) = word.strip_prefix("--module=") => return Some(main),
            word if word.starts_with(['-', '@']) => {}
            word => return Some(word),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_one_of_the_systems() {
        let has = |path: &str| Group::Unit("mail.service".into()).contains(path.as_ref());
        assert!(has("/system.slice/mail.service") && has("/a.slice/a-b.slice/mail.service/payload"));
        assert!(
            !has("/user.slice/user-7.slice/user@7.service/app.slice/mail.service")
                && !has("/system.slice/email.service")
        );
    }

    #[test]
    fn the_main_class_follows_the_options() {
        let cases = [
            ("-Xmx1g -cp lib/a.jar --add-opens java.base/java.lang=ALL-UNNAMED shop.Main 80", "shop.Main"),
            ("@options -jar /opt/shop.jar other.Class", "/opt/shop.jar"),
            ("-p mods -m shop/shop.Main", "shop/shop.Main"),
        ];
        for (line, main) in cases {
            assert_eq!(main_of(&Vec::from_iter(line.split(' ').map(String::from))), Some(main));
        }
    }
}
