//! Stands between a generation rank and a context rank, and rewrites their frames.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use disagg_core::wire::Preamble;
use disagg_transceiver::RequestParams;
use rmpv::Value;

/// The context rank's endpoint, and the proxy's, which replaces it in every frame.
struct Alias {
    real: String,
    proxy: String,
}

/// Gives parameters that lead to the same context rank through a proxy, which serves its first `connections`.
/// It shows `rewrite` every MessagePack map of every frame, as its fields.
pub fn proxy(
    params: &RequestParams,
    connections: usize,
    rewrite: fn(&mut Vec<(Value, Value)>),
) -> RequestParams {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let real = params.ctx_info_endpoint.clone().expect("an endpoint");
    let ours = listener.local_addr().expect("an address").to_string();
    let mut params = params.clone();
    params.ctx_info_endpoint = Some(ours.clone());
    thread::spawn(move || {
        for near in listener.incoming().flatten().take(connections) {
            let far = TcpStream::connect(&real).expect("the context rank");
            let copy = |stream: &TcpStream| stream.try_clone().expect("a descriptor");
            for (from, to) in [(copy(&near), copy(&far)), (far, near)] {
                let alias = Alias { real: real.clone(), proxy: ours.clone() };
                thread::spawn(move || {
                    let _ = forward(&from, &to, &alias, rewrite);
                    to.shutdown(Shutdown::Write)
                });
            }
        }
    });
    params
}

fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    alias: &Alias,
    rewrite: fn(&mut Vec<(Value, Value)>),
) -> io::Result<()> {
    to.set_nodelay(true)?;
    io::copy(&mut from.take(Preamble::BYTES as u64), &mut to)?;
    loop {
        let mut header = [0; 4];
        let mut body = Vec::new();
        from.read_exact(&mut header)?;
        from.take(u32::from_le_bytes(header).into()).read_to_end(&mut body)?;
        let mut value = rmpv::decode::read_value(&mut &body[..])?;
        visit(&mut value, alias, rewrite);
        body.clear();
        rmpv::encode::write_value(&mut body, &value)?;
        to.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())?;
    }
}

fn visit(value: &mut Value, alias: &Alias, rewrite: fn(&mut Vec<(Value, Value)>)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, alias, rewrite)),
        Value::Map(fields) => {
            fields.iter_mut().for_each(|(_, field)| visit(field, alias, rewrite));
            rewrite(fields);
        }
        _ if value.as_str() == Some(&alias.real) => *value = alias.proxy.as_str().into(),
        _ => {}
    }
}
