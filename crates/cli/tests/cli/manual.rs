//! Holds the manual's pages on the settings and the command to what they describe.

use std::collections::{BTreeMap, BTreeSet};

use disagg_transceiver::Settings;

use crate::command;

const SETTINGS: &str = include_str!("../../../../docs/settings.md");
const COMMAND: &str = include_str!("../../../../docs/command.md");

#[test]
fn the_manual_has_one_row_for_each_setting_with_its_default() {
    let mut documented = BTreeMap::new();
    for table in SETTINGS.split("| Key | Default | Meaning |\n|---|---|---|\n").skip(1) {
        for row in table.lines().take_while(|line| line.starts_with('|')) {
            let cells = Vec::from_iter(row.split('|').map(|cell| cell.trim().trim_matches('`')));
            assert_eq!(documented.insert(cells[1], cells[2]), None, "{row}");
        }
    }
    let defaults = serde_json::to_value(Settings::default()).unwrap();
    assert_eq!(Vec::from_iter(documented.keys()), Vec::from_iter(defaults.as_object().unwrap().keys()));
    for (key, default) in documented {
        if default == "not set" {
            assert!(defaults[key].is_null() || defaults[key] == serde_json::json!([]), "{key}");
        } else {
            assert_eq!(Settings::default().with(key, default), Ok(Settings::default()), "{key}");
        }
    }
}

#[test]
fn the_manuals_settings_files_are_read() {
    let files = Vec::from_iter(SETTINGS.split("```toml\n").skip(1));
    assert!(!files.is_empty());
    for file in files {
        Settings::from_toml(file.split_once("```").unwrap().0).unwrap();
    }
}

#[test]
fn the_manual_has_one_row_for_each_flag() {
    let flag_in = |line: &str| {
        let name = line.split_once("--")?.1;
        name.split([' ', '`']).next().map(String::from)
    };
    let mut real = BTreeSet::new();
    for subcommand in ["doctor", "plan", "bench"] {
        let help =
            String::from_utf8(command(&format!("{subcommand} --help")).output().unwrap().stdout).unwrap();
        // A flag's description is indented further than the flag.
        let names_a_flag = |line: &&str| line.starts_with("      --") || line.starts_with("  -");
        real.extend(help.lines().filter(names_a_flag).filter_map(flag_in));
    }
    let documented = COMMAND.lines().filter(|line| line.starts_with("| `--")).filter_map(flag_in);
    assert_eq!(BTreeSet::from_iter(documented), real);
}
