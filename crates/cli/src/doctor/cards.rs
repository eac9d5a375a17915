//! The RDMA cards of this host: whether each carries a request, and whether memory may be pinned for them.

use disagg_transceiver::LinkInfo;
use disagg_transport::native::{RdmaCard, rdma_cards};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

use crate::{bench, links, output};

#[derive(Serialize)]
pub struct Finding {
    pub name: String,
    pub works: bool,
    /// What a verified request from the card to itself went over.
    pub link: Option<LinkInfo>,
    pub problem: Option<String>,
}

/// One way to move a request through a card, and past any shorter way.
struct Trial {
    name: String,
    transport: &'static str,
    variables: Vec<(String, String)>,
}

/// Tries each card whose transport is one of `transports`.
pub fn examine(flags: &links::Flags, transports: &[&str]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for Trial { name, transport, variables } in rdma_cards().iter().flat_map(trials) {
        if !transports.contains(&transport) {
            continue;
        }
        let link = bench::trial(&flags.only(transport), variables);
        let problem = match &link {
            Ok(link) => link.fallback.clone(),
            Err(error) => Some(error.to_string()),
        };
        findings.push(Finding { name, works: link.is_ok(), link: link.ok(), problem });
    }
    findings
}

fn trials(card: &RdmaCard) -> Vec<Trial> {
    let variable = |name: &str, value: &str| (name.to_owned(), value.to_owned());
    if card.is_efa() {
        let variables = vec![variable("FI_EFA_IFACE", &card.name)];
        return vec![Trial { name: card.name.clone(), transport: "efa", variables }];
    }
    let trial = |port: &String| Trial {
        name: port.clone(),
        transport: "ucx",
        variables: vec![variable("UCX_NET_DEVICES", port), variable("UCX_TLS", "^sm,tcp,cuda_ipc")],
    };
    card.ports.iter().map(trial).collect()
}

/// Why this process may not pin a whole cache, if it has a card to pin one for.
pub fn locked_memory_problem() -> Option<String> {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt && !rdma_cards().is_empty())?;
    Some(format!(
        "only {} may be pinned, so a cache on the host cannot be registered with a card; set `ulimit -l unlimited`, or \
         give the container IPC_LOCK",
        output::size(limit)
    ))
}
