//! Builds the shim in `shim.c`, in front of whichever libfabric the loader finds.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use disagg_testkit::present;
use tempfile::TempDir;

const VERSIONS: &str = "FABRIC_1.0 { fi_version; fi_strerror; };
FABRIC_1.1 { fi_fabric; };
FABRIC_1.3 { fi_getinfo; fi_dupinfo; fi_freeinfo; };";

/// A library of its own, with counters of its own.
pub struct Shim(TempDir);

impl Shim {
    /// `None`, aloud, without a C compiler and libfabric's headers.
    pub fn build(macros: &[&str]) -> Option<Self> {
        let shim = Self(tempfile::tempdir().unwrap());
        for (name, text) in [
            ("probe.c", "#include <rdma/fabric.h>\n"),
            ("shim.c", include_str!("shim.c")),
            ("cards.c", include_str!("cards.c")),
            ("versions", VERSIONS),
        ] {
            fs::write(shim.0.path().join(name), text).unwrap();
        }
        let cc = |arguments: &str| {
            let mut cc = Command::new("cc");
            cc.current_dir(shim.0.path()).args(macros.iter().map(|name| format!("-D{name}")));
            let output = cc.args(arguments.split(' ')).output().map_err(|cause| cause.to_string())?;
            output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into_owned())
        };
        present("libfabric", cc("-fsyntax-only probe.c"))?;
        cc("-shared -fPIC -g -Wl,-Bsymbolic,--version-script=versions -o shim.so shim.c -ldl")
            .unwrap_or_else(|complaints| panic!("{complaints}"));
        Some(shim)
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("shim.so")
    }
}
