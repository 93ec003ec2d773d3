//! `cargo xtask dist`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::tools;

/// Each file of `packaging`, with its place.
const PLACES: [(&str, &str); 5] = [
    ("pltrace.service", "lib/systemd/system/pltrace.service"),
    ("pltrace-monitor.service", "lib/systemd/system/pltrace-monitor.service"),
    ("pltrace.yaml", "etc/pltrace/pltrace.yaml"),
    ("monitor.yaml", "etc/pltrace/monitor.yaml"),
    ("logrotate", "etc/logrotate.d/pltrace"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/pltrace"),
    ("zsh", "usr/share/zsh/vendor-completions/_pltrace"),
    ("fish", "usr/share/fish/vendor_completions.d/pltrace.fish"),
];

pub fn run(shell: &Shell) -> Result<()> {
    let package = package(shell, &tools::pltrace(shell)?, "target/dist")?;
    println!("{}", package.display());
    Ok(())
}

/// Makes a Debian package of this program, in that folder.
pub fn package(shell: &Shell, pltrace: &Path, folder: &str) -> Result<PathBuf> {
    tools::debian(shell, &["binutils", "dpkg-dev"])?;
    let (scratch, version) = (shell.create_temp_dir()?, env!("CARGO_PKG_VERSION"));
    let root = &scratch.path().join("pltrace");
    let install =
        |from: &Path, to: &str| cmd!(shell, "install -D --mode=644 {from} {root}/{to}").quiet().run();
    cmd!(shell, "install -D --strip {pltrace} {root}/usr/bin/pltrace").quiet().run()?;
    PLACES.iter().try_for_each(|(file, place)| install(&Path::new("packaging").join(file), place))?;
    for (from, to) in [("specs", "usr/share/pltrace/specs"), ("docs", "usr/share/doc/pltrace")] {
        let files = shell.read_dir(from)?.into_iter().filter(|path| path.is_file());
        cmd!(shell, "install -D --mode=644 --target-directory={root}/{to} {files...}").quiet().run()?;
    }
    let licences = ["LICENSE-MIT", "LICENSE-APACHE"]
        .map(|file| shell.read_file(file))
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    shell.write_file(
        root.join("usr/share/doc/pltrace/copyright"),
        format!("Under either of these licences, at your option.\n\n{}", licences.join("\n")),
    )?;
    for (name, place) in COMPLETIONS {
        shell.write_file(
            root.join(place),
            cmd!(shell, "{pltrace} completions {name}").quiet().output()?.stdout,
        )?;
    }
    shell.write_file(
        root.join("usr/share/man/man1/pltrace.1"),
        cmd!(shell, "{pltrace} manual").quiet().output()?.stdout,
    )?;
    cmd!(shell, "gzip -9 --no-name {root}/usr/share/man/man1/pltrace.1").quiet().run()?;

    let size = cmd!(shell, "du --summarize --block-size=1024 {root}").read()?;
    let control = shell
        .read_file("packaging/control")?
        .replace("{version}", version)
        .replace("{depends}", &libraries(shell, root)?);
    shell.write_file(
        root.join("DEBIAN/control"),
        control.replace("{size}", size.split('\t').next().unwrap_or_default()),
    )?;
    let settings =
        PLACES.iter().filter(|(_, place)| place.starts_with("etc/")).map(|(_, place)| format!("/{place}\n"));
    shell.write_file(root.join("DEBIAN/conffiles"), String::from_iter(settings))?;
    cmd!(shell, "install packaging/postinst packaging/prerm packaging/postrm {root}/DEBIAN").quiet().run()?;
    // Whatever the umask, the service must not find its files writable by others.
    cmd!(shell, "chmod --recursive a+rX,go-w {root}").quiet().run()?;
    let package = shell.create_dir(folder)?.join(format!("pltrace_{version}_amd64.deb"));
    cmd!(shell, "dpkg-deb --root-owner-group -Zgzip --build {root} {package}")
        .quiet()
        .ignore_stdout()
        .run()?;
    Ok(package)
}

/// The packages that the program needs, with their least versions.
fn libraries(shell: &Shell, root: &Path) -> Result<String> {
    // The tool works only inside a source package.
    let _inside = shell.push_dir(root.with_file_name(""));
    shell.write_file("debian/control", "")?;
    let found = cmd!(shell, "dpkg-shlibdeps -O {root}/usr/bin/pltrace").ignore_stderr().read()?;
    Ok(found.strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps found no libraries")?.into())
}
