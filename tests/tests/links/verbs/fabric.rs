//! Cuts the packets that reach the receiver's host.

use std::process::Command;

use super::senders::PORT;

/// Dropping it mends the cut.
pub struct Cut;

impl Cut {
    /// RoCE stops on every card, and TCP goes on.
    pub fn roce() -> Self {
        Self::dropping("udp dport 4791")
    }

    /// RoCE stops on the first card.
    pub fn first_card() -> Self {
        Self::dropping("iifname eth0 udp dport 4791")
    }

    /// Nothing of a rank's gets through.
    pub fn everything() -> Self {
        Self::dropping(&format!("tcp sport {PORT} accept; meta l4proto {{ tcp, udp }} iifname != lo"))
    }

    /// How many packets it has dropped.
    pub fn dropped(&self) -> u64 {
        let rules = nft("list table inet cut");
        rules.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }

    fn dropping(packets: &str) -> Self {
        nft(&format!(
            "table inet cut {{ chain in {{ type filter hook input priority 0; {packets} counter drop; }}; }}"
        ));
        Self
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        nft("delete table inet cut");
    }
}

fn nft(script: &str) -> String {
    let output = Command::new("nft").arg(script).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
