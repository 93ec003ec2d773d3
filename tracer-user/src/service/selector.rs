//! How a configuration names the processes of a component.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::config::OneOrMany;
use crate::privileges::Identity;
use crate::target::{Admission, Group};

/// A process must fit all that is given.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Selector {
    pub programs: Vec<PathBuf>,
    pub group: Option<Group>,
    pub main_class: Option<String>,
    user: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "keys such as `exe: /usr/bin/program` or `unit: name.service`")]
struct Written {
    exe: Option<OneOrMany<PathBuf>>,
    unit: Option<String>,
    cgroup: Option<PathBuf>,
    main_class: Option<String>,
    user: Option<String>,
}

impl TryFrom<Written> for Selector {
    type Error = &'static str;

    fn try_from(Written { exe, unit, cgroup, main_class, user }: Written) -> Result<Self, Self::Error> {
        let has_kind =
            |unit: &str| [".service", ".scope", ".slice", ".socket"].iter().any(|kind| unit.ends_with(kind));
        let group = match (unit, cgroup) {
            (Some(_), Some(_)) => return Err("give `unit` or `cgroup`, and not both"),
            (Some(unit), _) => Some(Group::Unit(if has_kind(&unit) { unit } else { unit + ".service" })),
            (_, Some(path)) => {
                let mounts = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd", "/sys/fs/cgroup"];
                Some(Group::Path(
                    Path::new("/")
                        .join(mounts.iter().find_map(|mount| path.strip_prefix(mount).ok()).unwrap_or(&path)),
                ))
            }
            _ => None,
        };
        match exe.map(Vec::from).unwrap_or_default() {
            programs if programs.is_empty() && group.is_none() && main_class.is_none() => {
                Err("give `exe`, `unit`, `cgroup` or `main_class`")
            }
            programs => Ok(Self { programs, group, main_class, user }),
        }
    }
}

impl Selector {
    pub fn admission(&self) -> Result<Admission> {
        let user =
            self.user.as_deref().map(Identity::named).transpose()?.map(|identity| identity.user.uid.as_raw());
        Ok(Admission { user, group: self.group.clone(), main_class: self.main_class.clone() })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.main_class, &self.programs[..]) {
            (Some(class), _) => write!(f, "a JVM that runs {class}")?,
            (None, [program, ..]) => write!(f, "a process of {}", program.display())?,
            (None, []) => write!(f, "a process")?,
        }
        match &self.group {
            Some(Group::Unit(unit)) => write!(f, " in {unit}"),
            Some(Group::Path(path)) => write!(f, " in the control group {}", path.display()),
            None => Ok(()),
        }
    }
}
