//! A transceiver's settings, from code, a TOML file and the environment.

pub(crate) mod address;
mod allow_list;
mod bind;
mod encryption;
mod file;
mod values;
mod variables;

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use disagg_core::session::Limits;
use disagg_core::staging::RingShape;
use disagg_core::wire::channel::Secrets;
use disagg_core::{Result, ensure, error};
use disagg_memory::Device;
use disagg_transport::LinkSetup;
use disagg_transport::pipeline::{Compression, Resources};
use serde::{Serialize, Serializer};

pub use allow_list::AllowList;
pub use encryption::Encryption;
use values::{Bytes, MbitPerS, Value};
use variables::Variable;

const LONGEST_WAIT: Duration = Duration::from_secs(30 * 24 * 3600);
/// Covers a router's hop, or a slow layer of prefill. On an H200's host it saved 50 µs after a 30 ms layer.
const GPU_SPIN: Duration = Duration::from_millis(100);
/// At this rate, the chunks or writes of eight busy links all get a turn within the default `transfer_timeout`.
const LEAST_MBIT_PER_S: u64 = 100;
const MAX_THREADS: usize = 256;
/// Gather, wire and scatter each have a chunk to work on, given the socket's own buffer.
const CHUNKS_PER_STREAM: u32 = 2;

macro_rules! settings {
    ($($(#[doc = $doc:literal])* $field:ident: $type:ty = $default:expr, $key:literal $(as $unit:ty)?;)*) => {
        /// How a transceiver listens, waits and copies.
        ///
        /// Each setting has a method here, a key in a TOML file, and a variable: `DISAGG_` and the key in
        /// capitals. Variables are applied last, when a transceiver or a [`TcpGroup`](crate::TcpGroup) starts.
        /// As text, a value may have a unit, such as `30s` or `2MiB`, and `bind` may name an interface or this host.
        /// It serialises as a map of those keys, with the secrets hidden.
        ///
        /// ```
        /// # use std::time::Duration;
        /// # use disagg_transceiver::Settings;
        /// let settings = Settings::from_toml("ports = '7400-7499'\nlease_ms = 5000")?.checksums(true);
        /// assert_eq!(settings.lease, Duration::from_secs(5));
        /// # disagg_transceiver::Result::<()>::Ok(())
        /// ```
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $doc])* #[doc = concat!("\n\nKey: `", $key, "`.")] pub $field: $type,)*
            reads_environment: bool,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* reads_environment: true }
            }
        }

        impl Settings {
            const KEYS: &[&str] = &[$($key),*];

            $(
                #[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
                #[must_use]
                pub fn $field(self, $field: $type) -> Self {
                    Self { $field, ..self }
                }
            )*

            fn set(&mut self, key: &str, text: &str) -> Result<()> {
                match key.to_ascii_lowercase().as_str() {
                    $($key => self.$field = <$type as Value<$($unit)?>>::parse(text.trim())?,)*
                    _ => return Err(error!(Invalid, "there is no such setting; the keys are {}", Self::KEYS.join(", "))),
                }
                Ok(())
            }
        }

        impl Serialize for Settings {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_map([$(($key, <$type as Value<$($unit)?>>::show(&self.$field))),*])
            }
        }
    };
}

settings! {
    /// The address to listen on. The default is loopback.
    bind: IpAddr = Ipv4Addr::LOCALHOST.into(), "bind";
    /// The host name or address that peers dial. The default is `bind`. One that cannot lead to `bind` is refused.
    advertise: Option<String> = None, "advertise";
    /// The ports to listen on, as `7400-7499`. Each rank takes the first that is free. The default, 0, takes any.
    ports: RangeInclusive<u16> = 0..=0, "ports";
    /// The cluster secret, or two while it is being rotated, with a comma between. Listening beyond loopback needs one.
    secrets: Secrets = Secrets::default(), "secrets";
    /// A file with one secret per line. Lines that start with `#` are comments. It is read again for each new connection.
    secrets_file: Option<PathBuf> = None, "secrets_file";
    /// Allows listening beyond loopback without a secret. Whoever can reach the port can then read requests.
    allow_unauthenticated: bool = false, "allow_unauthenticated";
    /// When to ask for encryption: `auto`, `always` or `off`. The default, `auto`, asks unless the peer is on loopback.
    encryption: Encryption = Encryption::Auto, "encryption";
    /// When to compress a bf16 cache on `tcp`, without loss: `auto`, `always` or `off`. Both ends must be for it. The
    /// default, `auto`, is while the rank's links are slow enough to gain.
    compression: Compression = Compression::Auto, "compression";
    /// The endpoints that request parameters may name. The default allows all.
    allowed_endpoints: AllowList = AllowList::default(), "allowed_endpoints";
    /// Checks every block end to end, if either side says so.
    checksums: bool = false, "checksums";
    /// The transports to try, best first. The default, `auto`, is all that this build has.
    transports: Vec<String> = Vec::new(), "transports";
    /// Refuses a link that is a fallback, instead of warning of it.
    strict: bool = false, "strict";
    /// The file to load instead of `libucp.so.0`.
    ucx_library: Option<PathBuf> = None, "ucx_library";
    /// The file to load instead of `libnccl.so.2`.
    nccl_library: Option<PathBuf> = None, "nccl_library";
    /// Beyond this many NCCL communicators, idle ones are destroyed. The default is 32.
    nccl_communicators: usize = 32, "nccl_communicators";
    /// The file to load instead of `libfabric.so.1`.
    efa_library: Option<PathBuf> = None, "efa_library";
    /// The libfabric provider of the `efa` transport, if not `efa`.
    efa_provider: Option<String> = None, "efa_provider";
    /// A directory that the containers of one host all mount, so that `local` joins them although each has a network of
    /// its own.
    shared_directory: Option<PathBuf> = None, "shared_directory";
    /// Never lets a sender write to pages itself. It costs a copy, but a frozen peer then holds no page.
    force_staging: bool = false, "force_staging";
    /// Whether `request_and_receive_async` returns before its transfer has ended. The default is true.
    overlap: bool = true, "overlap";
    /// How long a request waits for its other half to appear, or for a retry. The default is 30 s.
    lease: Duration = Duration::from_secs(30), "lease_ms";
    /// How long a slice that is ready and granted may take to arrive. The default is 60 s.
    transfer_timeout: Duration = Duration::from_secs(60), "transfer_timeout_ms";
    /// How long a peer may miss its heartbeats, which come at least twice a second. The default is 10 s.
    peer_timeout: Duration = Duration::from_secs(10), "peer_timeout_ms";
    /// How long a connection may go unused before its mappings, keys and rings are freed. The default is 10 min.
    idle_timeout: Duration = Duration::from_secs(600), "idle_timeout_ms";
    /// How long a request may make no progress before the health check fails. The default is 120 s.
    stuck_after: Duration = Duration::from_secs(120), "stuck_after_ms";
    /// How long first contact may take, mapping the peer's pools included. The default is 30 s.
    connect_timeout: Duration = Duration::from_secs(30), "connect_timeout_ms";
    /// How long the ranks of an instance wait for one another. The default is 120 s.
    group_timeout: Duration = Duration::from_secs(120), "group_timeout_ms";
    /// How long a status call waits for `at_least_request_num` requests. The default is 1 s.
    status_wait: Duration = Duration::from_secs(1), "status_wait_ms";
    /// How long shutdown waits for peers to let go of pages. The default is 5 s.
    shutdown_timeout: Duration = Duration::from_secs(5), "shutdown_timeout_ms";
    /// How many sessions may be open, each holding one aux slot. The default is 16,384.
    aux_slots: usize = 16_384, "aux_slots";
    /// Threads that copy host memory. The default is one for each core, up to 8.
    copy_threads: Option<usize> = None, "copy_threads";
    /// The most SMs that copies may occupy on a GPU. The default is no cap within one GPU, 32 to another GPU, and
    /// 16 to host memory.
    max_sms: Option<u32> = None, "max_sms";
    /// How long threads poll instead of sleeping, after any news of an open request. Waking a thread takes
    /// longer than a GPU needs for a short request. The default is 100 ms beside a GPU, and 0 on the host,
    /// whose cores do the copying.
    spin: Option<Duration> = None, "spin_ms";
    /// Streams of chunks to each peer, and threads that serve them. The default is one for each core, up to 8.
    /// Beyond loopback, `tcp` then has 8 streams however few the cores are.
    streams: Option<u32> = None, "streams";
    /// The size of a staged chunk. The default is 2 MiB.
    chunk_bytes: u64 = 2 << 20, "chunk_bytes" as Bytes;
    /// The most Mbit/s of cache that the rank sends over the network, to all its peers together. By default there is no cap.
    max_mbit_per_s: Option<u64> = None, "max_mbit_per_s" as MbitPerS;
}

impl Settings {
    /// The defaults, with the keys of a TOML file applied. It may also say `version = 1`.
    ///
    /// # Errors
    /// Names the file, and the key that is unknown or wrong.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::default().with_file(path)
    }

    /// As [`from_file`](Self::from_file), but the keys that the file leaves out keep their values.
    ///
    /// # Errors
    /// Names the file, and the key that is unknown or wrong.
    pub fn with_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let read = crate::files::read(path.as_ref())
            .and_then(|bytes| self.with_toml(&encoding_rs::UTF_8.decode(&bytes).0));
        read.map_err(|error| error.context(path.as_ref().display()))
    }

    /// As [`from_file`](Self::from_file), from the text.
    ///
    /// # Errors
    /// Names the key that is unknown or wrong.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::default().with_toml(text)
    }

    fn with_toml(self, text: &str) -> Result<Self> {
        let values = file::parse(text)?;
        values.iter().try_fold(self, |settings, (key, value)| settings.with(key, value))
    }

    /// Sets one key from text, spelt as its variable would be.
    ///
    /// # Errors
    /// Names the key that is unknown or wrong.
    pub fn with(mut self, key: &str, value: &str) -> Result<Self> {
        self.set(key, value).map_err(|error| error.context(key))?;
        Ok(self)
    }

    /// Keeps `DISAGG_*` variables from overriding these.
    #[must_use]
    pub fn ignore_environment(self) -> Self {
        Self { reads_environment: false, ..self }
    }

    /// Applies the `DISAGG_*` variables now, instead of at the start.
    ///
    /// # Errors
    /// Names the variable whose value is wrong, or whose name is nearly a setting's. One that is like no setting only
    /// warns, and those that Kubernetes sets for a service are ignored.
    pub fn with_environment(self) -> Result<Self> {
        if !self.reads_environment {
            return Ok(self);
        }
        let variables = std::env::vars_os();
        self.ignore_environment().with_variables(
            variables.map(|(name, value)| [name, value].map(|text| text.to_string_lossy().into_owned())),
        )
    }

    fn with_variables(mut self, variables: impl IntoIterator<Item = [String; 2]>) -> Result<Self> {
        for [name, value] in variables {
            // An empty variable counts as unset.
            if value.is_empty() {
                continue;
            }
            match variables::classify(&name, &value, Self::KEYS) {
                Variable::Setting(key) => self.set(key, &value).map_err(|error| error.context(name))?,
                Variable::Typo(key) => {
                    let meant = variables::name_of(key);
                    let unit = if key.ends_with("_ms") {
                        " (its value is in milliseconds, or has a unit as in 30s)"
                    } else {
                        ""
                    };
                    return Err(error!(
                        Invalid,
                        "{name} is no setting; rename it to {meant}, or unset it{unit}"
                    ));
                }
                Variable::Unknown => tracing::warn!("{name:?} is no setting, and is ignored"),
                Variable::Foreign => {}
            }
        }
        Ok(self)
    }

    /// Makes the checks that a start would make, so that an engine can fail before it loads its model. Apply
    /// [the variables](Self::with_environment) first.
    ///
    /// # Errors
    /// Names the setting that is wrong, or the file that cannot be read.
    pub fn check(&self) -> Result<()> {
        let bind = self.bind;
        self.secrets_on(bind)?;
        address::check_published(bind, self.advertise.as_deref())?;
        if let Some(directory) = &self.shared_directory {
            disagg_transport::same_host::check_directory(directory)
                .map_err(|error| error.context("shared_directory"))?;
        }
        ensure!(!self.ports.is_empty(), Invalid, "ports must start with the lower one");
        ensure!(
            self.aux_slots > 0 && self.max_sms != Some(0),
            Invalid,
            "aux_slots and max_sms must be at least 1"
        );
        ensure!(
            self.copy_threads.is_none_or(|threads| (1..=MAX_THREADS).contains(&threads)),
            Invalid,
            "copy_threads must be 1 to {MAX_THREADS}"
        );
        ensure!(
            self.max_mbit_per_s.is_none_or(|cap| cap >= LEAST_MBIT_PER_S),
            Invalid,
            "max_mbit_per_s must be at least {LEAST_MBIT_PER_S}; leave it unset for no cap"
        );
        self.check_times()?;
        // Meeting a peer with the same settings checks the ring's limits.
        self.ring().meet(self.ring()).map_err(|error| error.context("streams or chunk_bytes"))?;
        Ok(())
    }

    fn check_times(&self) -> Result<()> {
        let deadlines = [
            ("lease_ms", self.lease),
            ("transfer_timeout_ms", self.transfer_timeout),
            ("peer_timeout_ms", self.peer_timeout),
            ("connect_timeout_ms", self.connect_timeout),
            ("group_timeout_ms", self.group_timeout),
            ("idle_timeout_ms", self.idle_timeout),
            ("stuck_after_ms", self.stuck_after),
        ];
        let waits = [
            ("status_wait_ms", self.status_wait),
            ("shutdown_timeout_ms", self.shutdown_timeout),
            ("spin_ms", self.spin.unwrap_or_default()),
        ];
        for (key, time) in deadlines {
            ensure!(!time.is_zero(), Invalid, "{key} cannot be 0");
        }
        for (key, time) in deadlines.into_iter().chain(waits) {
            ensure!(time <= LONGEST_WAIT, Invalid, "{key} cannot be longer than 30 days");
        }
        Ok(())
    }

    /// Whether a cluster secret is set, directly or as a file.
    pub fn has_secret(&self) -> bool {
        self.secrets_file.is_some() || !self.secrets.is_empty()
    }

    /// The secrets in force for a listener on `ip`.
    pub(crate) fn secrets_on(&self, ip: IpAddr) -> Result<Secrets> {
        let secrets = self.read_secrets()?;
        ensure!(
            ip.is_loopback() || self.allow_unauthenticated || !secrets.is_empty(),
            Invalid,
            "listening on {ip} needs a cluster secret: set secrets or secrets_file, or on a trusted network allow_unauthenticated"
        );
        Ok(secrets)
    }

    pub(crate) fn read_secrets(&self) -> Result<Secrets> {
        let Some(path) = &self.secrets_file else { return Ok(self.secrets.clone()) };
        ensure!(self.secrets.is_empty(), Invalid, "set secrets or secrets_file, not both");
        crate::files::read_secrets(path).map_err(|error| error.context("secrets_file"))
    }

    pub(crate) fn limits(&self) -> Limits {
        let Self { lease, transfer_timeout, peer_timeout, idle_timeout, aux_slots, .. } = *self;
        Limits { lease, transfer_timeout, peer_timeout, idle_timeout, aux_slots }
    }

    /// What a link knows from this rank alone, as if its peer were set up alike.
    pub(crate) fn link_setup(&self, resources: &Resources) -> LinkSetup {
        let mut setup = LinkSetup::new(resources.pools.clone(), resources.engine.device(), self.ring());
        setup.allow_direct = !self.force_staging;
        setup.named = !self.transports.is_empty();
        setup.local_ip = self.bind;
        setup.ports = self.ports.clone();
        setup.shared_directory = self.shared_directory.clone();
        setup
    }

    pub(crate) fn spin_on(&self, device: Device) -> Duration {
        self.spin.unwrap_or(if device.is_gpu() { GPU_SPIN } else { Duration::ZERO })
    }

    pub(crate) fn ring(&self) -> RingShape {
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8) as u32);
        RingShape::new(self.streams.unwrap_or_else(cores), CHUNKS_PER_STREAM, self.chunk_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_sets_its_keys_and_variables_override_them() {
        let file = "version = 1\nlease_ms = 5_000\nports = '7400-7499'\ntransports = ['tcp', 'local']\nmax_sms = 8\n";
        let variables = [
            ["DISAGG_LEASE_MS", "7"],
            ["DISAGG_OVERLAP", "0"],
            ["DISAGG_PORT", "tcp://10.0.0.1:80"],
            ["PATH", "x"],
        ];
        let settings =
            Settings::from_toml(file).unwrap().with_variables(variables.map(|pair| pair.map(String::from)));
        let expected = Settings::default()
            .ports(7400..=7499)
            .transports(vec!["tcp".into(), "local".into()])
            .max_sms(Some(8));
        assert_eq!(settings, Ok(expected.lease(Duration::from_millis(7)).overlap(false)));
    }

    #[test]
    fn values_with_units_and_names_in_any_case_equal_their_plain_spellings() {
        for (key, typed, plain) in [
            ("lease_ms", "45s", "45000"),
            ("idle_timeout_ms", "1.5 min", "90000"),
            ("chunk_bytes", "4MiB", "4194304"),
            ("aux_slots", "1K", "1024"),
            ("max_mbit_per_s", "2.5Gbit/s", "2500"),
            ("checksums", "Yes", "true"),
            ("overlap", "OFF", "false"),
            ("encryption", "Always", "always"),
            ("streams", "AUTO", "auto"),
            ("transports", "Auto", "auto"),
            ("bind", "lo", "127.0.0.1"),
        ] {
            let expected = Settings::from_toml(&format!("{key} = '{plain}'")).unwrap();
            let file = format!("{} = '{typed}'", key.to_uppercase());
            assert_eq!(Settings::from_toml(&file).as_ref(), Ok(&expected), "{file}");
            let variable = [variables::name_of(key), typed.into()];
            assert_eq!(Settings::default().with_variables([variable]), Ok(expected), "{key}");
        }
    }

    #[test]
    fn settings_serialise_to_keys_that_read_back_the_same() {
        let file = "ports = '7400-7499'\nspin_ms = '250us'\nlease_ms = '1min'\nmax_mbit_per_s = 800\n\
                    allowed_endpoints = ['[fd00::/8]:7400', '*.svc']\ntransports = ['tcp']\nencryption = 'off'";
        let settings = Settings::from_toml(file).unwrap();
        let keys = serde_json::to_value(&settings).unwrap();
        assert_eq!(keys["lease_ms"], 60_000);
        let set = keys.as_object().unwrap().iter().filter(|(_, value)| !value.is_null());
        let file = String::from_iter(set.map(|(key, value)| format!("{key} = {value}\n")));
        assert_eq!(Settings::from_toml(&file), Ok(settings));
    }

    #[test]
    fn a_secret_is_never_shown() {
        let good = Settings::from_toml("secrets = ['hunter2-hunter2-new', 'hunter2-hunter2-old']").unwrap();
        let bad = ["secrets = 'hunter2'", "secrets = hunter2", "secrets = 'hunter2", "secret = 'hunter2'"];
        let errors = bad.map(|file| Settings::from_toml(file).unwrap_err());
        let variable =
            good.clone().with_variables([["DISAGG_SECRETS".into(), "hunter2".into()]]).unwrap_err();
        let typo = good.clone().with_variables([["DISAGG_SECRET".into(), "hunter2".into()]]).unwrap_err();
        let shown = format!("{good:?} {} {errors:?} {variable:?} {typo:?}", serde_json::json!(good));
        assert!(shown.contains("[2 hidden]") && !shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (file, expected) in [
            ("leas_ms = 5", "leas_ms: there is no such setting; the keys are bind,"),
            ("[disagg]\nlease_ms = 5", "disagg: there is no such setting"),
            (
                "lease_ms = 1.5",
                r#"lease_ms: "1.5" is not a whole number of milliseconds, or a time such as 30s"#,
            ),
            ("lease_ms = -1", "is not a whole number"),
            ("ports = [7400, 7499]", "is not a port, or a range"),
            ("overlap = true\nbind = localhost", "line 2 is not TOML"),
            ("lease_ms = 5\nLEASE_MS = 6", "lease_ms is set twice"),
            ("max_mbit_per_s = '10G'", "is not a rate"),
            ("version = 2", "version 1 only"),
            ("bind = '0.0.0.0'", "needs a cluster secret"),
            ("bind = '0.0.0.0'\nsecrets = '0123456789abcdef'", "set advertise"),
            ("secrets_file = '/nonesuch'", "secrets_file: /nonesuch"),
            ("secrets_file = '/dev/null'", "/dev/null"),
            ("allowed_endpoints = ['10.0.0.0/40']", "is no address, network"),
            ("bind = '0.0.0.0'\nallow_unauthenticated = true", "set advertise"),
            ("shared_directory = '/nonesuch'", "shared_directory: cannot make a socket in /nonesuch"),
            ("encryption = false", "is not auto, always or off"),
            ("peer_timeout_ms = 0", "peer_timeout_ms cannot be 0"),
            ("lease_ms = 9223372036854775807", "lease_ms cannot be longer than 30 days"),
            ("chunk_bytes = '1G'", "chunk_bytes: a chunk has 64 bytes to 256 MiB"),
            ("max_mbit_per_s = 0", "at least 100"),
            ("streams = 0", "1 to 64 streams"),
        ] {
            let error = Settings::from_toml(file).and_then(|settings| settings.check()).unwrap_err();
            assert!(error.to_string().contains(expected), "{file}: {error}");
        }
        let error =
            Settings::default().with_variables([["DISAGG_STREAMS".into(), "many".into()]]).unwrap_err();
        assert_eq!(error.to_string(), r#"DISAGG_STREAMS: "many" is not a whole number, such as 4096 or 4K"#);
    }
}
