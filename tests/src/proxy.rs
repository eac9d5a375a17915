//! Stands between a generation rank and a context rank that have no secret, and rewrites their frames.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use disagg_core::wire::channel::{Capabilities, Channel, FrameReader, FrameWriter, Handshake, Party, Role};
use disagg_transceiver::{RequestParams, Result, Secrets};
use disagg_transport::handshake_randomness;
use rmpv::Value;

/// Is shown every MessagePack map of every frame, as its fields.
type Rewrite = fn(&mut Vec<(Value, Value)>);

/// The context rank's endpoint, and the proxy's, which replaces it in every frame.
#[derive(Clone)]
struct Alias {
    real: String,
    proxy: String,
}

/// Gives parameters that lead to the same context rank through a proxy, which serves its first `connections`.
pub fn proxy(params: &RequestParams, connections: usize, rewrite: Rewrite) -> RequestParams {
    proxy_with(Capabilities::OURS, params, connections, rewrite)
}

/// As [`proxy`], but each rank sees a peer that has only these `capabilities`.
pub fn proxy_with(
    capabilities: Capabilities,
    params: &RequestParams,
    connections: usize,
    rewrite: Rewrite,
) -> RequestParams {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let real = params.ctx_info_endpoint.clone().expect("an endpoint");
    let alias = Alias { real, proxy: listener.local_addr().expect("an address").to_string() };
    let mut params = params.clone();
    params.ctx_info_endpoint = Some(alias.proxy.clone());
    let party = move |role| Party { capabilities, ..Party::new(role, "", Secrets::default(), false) };
    thread::spawn(move || {
        for near in listener.incoming().flatten().take(connections) {
            let far = TcpStream::connect(&alias.real).expect("the context rank");
            let near_channel =
                shake_hands(&near, party(Role::Listener)).expect("the generation rank's channel");
            let far_channel = shake_hands(&far, party(Role::Dialler)).expect("the context rank's channel");
            let copy = |stream: &TcpStream| stream.try_clone().expect("a descriptor");
            for (from, reader, to, writer) in [
                (copy(&near), near_channel.reader, copy(&far), far_channel.writer),
                (far, far_channel.reader, near, near_channel.writer),
            ] {
                let alias = alias.clone();
                thread::spawn(move || {
                    let _ = forward(&from, reader, &to, writer, |value| visit(value, &alias, rewrite));
                    to.shutdown(Shutdown::Write)
                });
            }
        }
    });
    params
}

fn shake_hands(mut stream: &TcpStream, party: Party) -> Result<Channel> {
    let mut handshake = Handshake::new(party, handshake_randomness()?);
    stream.set_nodelay(true)?;
    loop {
        let mut out = Vec::new();
        let opened = handshake.advance(&mut out)?;
        stream.write_all(&out)?;
        match opened {
            Some(channel) => return Ok(channel),
            None => read_some(stream, handshake.tail())?,
        }
    }
}

fn read_some(mut stream: &TcpStream, into: &mut Vec<u8>) -> io::Result<()> {
    let mut buffer = [0; 4096];
    let len = stream.read(&mut buffer)?;
    into.extend(&buffer[..len]);
    if len == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

fn forward(
    from: &TcpStream,
    mut reader: FrameReader,
    mut to: &TcpStream,
    mut writer: FrameWriter,
    change: impl Fn(&mut Value),
) -> Result<()> {
    loop {
        while let Some(mut value) = reader.next_frame()? {
            change(&mut value);
            let mut frame = Vec::new();
            writer.write(&value, &mut frame)?;
            to.write_all(&frame)?;
        }
        read_some(from, reader.tail())?;
    }
}

fn visit(value: &mut Value, alias: &Alias, rewrite: Rewrite) {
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
