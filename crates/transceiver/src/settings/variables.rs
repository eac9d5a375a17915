//! Tells a setting's variable from a typo of one, and both from the variables of others.

use strsim::damerau_levenshtein as edits;

const PREFIX: &str = "DISAGG_";

/// What people add to a name, or leave out of it, without meaning another setting.
const FILLERS: &[&str] = &[
    "ms", "millis", "us", "s", "sec", "secs", "seconds", "min", "minutes", "bytes", "size", "kb", "kib",
    "mb", "mib", "enable", "enabled", "use", "mode", "addr", "address", "path", "key", "range", "list",
    "num", "verify", "require",
];

/// What a variable is to a transceiver.
#[derive(Debug, PartialEq)]
pub(super) enum Variable {
    /// It sets this key.
    Setting(&'static str),
    /// It sets nothing, but was surely meant to set this key.
    Typo(&'static str),
    /// It has our prefix, and is like no key.
    Unknown,
    /// It is somebody else's.
    Foreign,
}

pub(super) fn name_of(key: &str) -> String {
    format!("{PREFIX}{}", key.to_ascii_uppercase())
}

pub(super) fn classify(name: &str, value: &str, keys: &[&'static str]) -> Variable {
    let suffix = name.strip_prefix(PREFIX).map(str::to_ascii_lowercase);
    if let Some(key) = keys.iter().find(|key| suffix.as_deref() == Some(key)) {
        return Variable::Setting(key);
    }
    let name = name.to_ascii_lowercase();
    let Some(meant) = after_prefix(&name) else { return Variable::Foreign };
    if has_another_use(meant) || describes_a_service(&name, value) {
        return Variable::Foreign;
    }
    // The nearest key to these is `secrets`, but a user who took that advice would make the path itself the secret.
    let meant = &meant.replace("secret_path", "secrets_file").replace("secrets_path", "secrets_file");
    let nearest = keys.iter().filter(|key| resembles(meant, key)).min_by_key(|key| edits(meant, key));
    match nearest {
        Some(key) => Variable::Typo(key),
        // The test kit's, such as `DISAGG_REQUIRE_UCX`.
        None if meant.starts_with("require_") => Variable::Foreign,
        None if suffix.is_some() => Variable::Unknown,
        None => Variable::Foreign,
    }
}

/// What follows our prefix in a lower-case name, even if that prefix is misspelt.
fn after_prefix(name: &str) -> Option<&str> {
    let name = name.trim_start_matches(is_separator);
    let (first, rest) = name.split_once(is_separator).unwrap_or((name, ""));
    // Two edits of a word this short reach others, such as `diag`.
    let allowed = if first.starts_with("dis") { 2 } else { 1 };
    if edits(first, "disagg") <= allowed { Some(rest) } else { name.strip_prefix("disagg") }
}

/// The project's own other variables, and two common words that are one letter from `bind`.
fn has_another_use(suffix: &str) -> bool {
    ["log", "wheel", "bin", "kind"].contains(&suffix) || suffix.starts_with("test_")
}

/// Whether Kubernetes, or a Docker link, sets it for a service named `disagg` or `disagg-something`.
fn describes_a_service(name: &str, value: &str) -> bool {
    let words = Vec::from_iter(name.split('_'));
    let is_url = ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme));
    let describes_port = |words: &[&str]| matches!(words, ["port", number, "tcp" | "udp" | "sctp"] if number.parse::<u16>().is_ok());
    (name.ends_with("_port") && is_url)
        || (name.ends_with("_name") && value.starts_with('/'))
        || ["_service_host", "_service_port", "_env_"].iter().any(|part| name.contains(part))
        || words.windows(3).any(describes_port)
}

fn resembles(name: &str, key: &str) -> bool {
    let is_near = |name: &str, key: &str| {
        let allowed = if key.len() <= 6 { 1 } else { 2 };
        let is_abbreviation = key.starts_with(name) && name.len() >= 6.max(key.len() / 2);
        edits(name, key) <= allowed || is_abbreviation
    };
    is_near(&letters(name, &[]), &letters(key, &[]))
        || is_near(&letters(name, FILLERS), &letters(key, FILLERS))
}

/// Its words run together, but for those that are `left_out`.
fn letters(name: &str, left_out: &[&str]) -> String {
    name.split(is_separator).filter(|word| !left_out.contains(word)).collect()
}

fn is_separator(character: char) -> bool {
    !character.is_ascii_alphanumeric()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn a_near_miss_is_a_typo_of_its_key() {
        for (key, names) in [
            ("checksums", "DISAGG_CHECKSUM DISAGG_CHEKCSUMS DISAGG_CHECK_SUMS DISAGG_ENABLE_CHECKSUM"),
            (
                "checksums",
                "DISAG_CHECKSUMS DISSAG_CHECKSUMS DIASGG_CHECKSUM disagg_checksums Disagg_Checksums",
            ),
            (
                "checksums",
                "DISAGG__CHECKSUMS DISAGGCHECKSUMS DISAGG-CHECKSUMS DISAGG_CHECKSUMS_ _DISAGG_CHECKSUMS",
            ),
            ("secrets", "DISAGG_SECRET DISAGG_SECRET_KEY"),
            ("secrets_file", "DISAGG_SECRET_FILE DISAGG_SECRETS__FILE DISAGG_SECRET_PATH"),
            ("checksums", "DISAGG_VERIFY_CHECKSUMS DISAGG_REQUIRE_CHECKSUMS"),
            ("lease_ms", "DISAGG_LEASE DISAGG_LEASE_S DISAGG_LEASE_SECONDS"),
            ("peer_timeout_ms", "DISAGG_PEER_TIMEOUT DISAGG_PEER_TIMOUT_SECS"),
            ("transports", "DISAGG_TRANSPORT"),
            ("ports", "DISAGG_PORT DISAGG_PORT_RANGE"),
            ("bind", "DISAGG_BIDN DISAGG_BIND_ADDRESS"),
            ("strict", "DISAGG_STRICT_MODE"),
            ("allowed_endpoints", "DISAGG_ALLOW_ENDPOINTS"),
            ("ucx_library", "DISAGG_UCX_LIB DISAGG_UCX_LIBRARY_PATH"),
        ] {
            for name in names.split(' ') {
                assert_eq!(classify(name, "7400", Settings::KEYS), Variable::Typo(key), "{name}");
            }
        }
    }

    #[test]
    fn every_key_is_itself_and_is_found_without_any_one_of_its_letters() {
        for key in Settings::KEYS {
            let name = name_of(key);
            assert_eq!(classify(&name, "1", Settings::KEYS), Variable::Setting(key));
            for place in 0..name.len() {
                let typo = format!("{}{}", &name[..place], &name[place + 1..]);
                if typo != "DISAGG_BIN" {
                    assert_eq!(classify(&typo, "1", Settings::KEYS), Variable::Typo(key), "{typo}");
                }
            }
        }
    }

    #[test]
    fn what_kubernetes_and_docker_set_for_a_service_is_theirs() {
        for service in ["DISAGG", "DISAGG_PREFILL", "DISAGG_SECRETS", "DISAGG_LEASE", "DISAGG_S", "DISAG"] {
            for (suffix, value) in [
                ("PORT", "tcp://10.0.0.7:7400"),
                ("PORT", "udp://[fd00::7]:7400"),
                ("SERVICE_HOST", "10.0.0.7"),
                ("SERVICE_PORT", "7400"),
                ("SERVICE_PORT_HTTP", "80"),
                ("PORT_7400_TCP", "tcp://10.0.0.7:7400"),
                ("PORT_7400_TCP_ADDR", "10.0.0.7"),
                ("PORT_7400_TCP_PORT", "7400"),
                ("PORT_7400_TCP_PROTO", "tcp"),
                ("NAME", "/router/disagg"),
                ("ENV_DISAGG_CHECKSUMS", "1"),
            ] {
                let name = format!("{service}_{suffix}");
                assert_eq!(classify(&name, value, Settings::KEYS), Variable::Foreign, "{name}");
            }
        }
    }

    #[test]
    fn other_variables_are_no_typos() {
        let foreign = "DISAGG_LOG DISAGG_WHEEL DISAGG_BIN DISAGG_TEST_SEED DISAGG_REQUIRE_UCX PORT CHECKSUMS DISPLAY \
                       DIAG_PORT DISABLE_CHECKSUMS DISAGGREGATION_MODE TRTLLM_DISAGG_STREAMS DISAGG é";
        for name in foreign.split(' ') {
            assert_eq!(classify(name, "1", Settings::KEYS), Variable::Foreign, "{name}");
        }
        for name in
            "DISAGG_ DISAGG_MODE DISAGG_HOSTS DISAGG_SCRIPT DISAGG_PROXY_PORT DISAGG_MODEL_PATH".split(' ')
        {
            assert_eq!(classify(name, "1", Settings::KEYS), Variable::Unknown, "{name}");
        }
    }
}
