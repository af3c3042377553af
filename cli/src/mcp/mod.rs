//! Serves the tools over the Model Context Protocol, on standard input and output.

mod tools;

use std::sync::Arc;

use anyhow::Result;
use coppice_runtime::{Client, api};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tools::ToolContext;

const INSTRUCTIONS: &str = "A branch is a sandbox on the project whose files and live processes are committed after each command. \
    Start one with `new`, try things in forks, and merge or roll back. A revision is NAME, NAME@STEP or a commit id. \
    Nothing reaches the real folder until the user runs `coppice apply NAME`.";

struct Server {
    client: Client,
    template: Arc<api::Create>,
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("coppice", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all().into_iter().map(|(tool, _)| tool).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some((_, perform)) = tools::all().into_iter().find(|(tool, _)| tool.name == request.name) else {
            return Err(ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None));
        };
        let cancelled = context.ct;
        let client = self.client.clone().hanging_up_when(move || cancelled.is_cancelled());
        let (template, arguments) = (self.template.clone(), request.arguments.unwrap_or_default().into());
        let outcome =
            tokio::task::spawn_blocking(move || ToolContext::new(client, template).report(perform, arguments)).await;
        let (text, is_error) = outcome.map_err(|error| ErrorData::internal_error(error.to_string(), None))?;
        Ok(if is_error { CallToolResult::error } else { CallToolResult::success }(vec![ContentBlock::text(text)])
            .into())
    }
}

/// The branches that the client starts are like `template`. Returns when it closes its end.
pub fn serve(client: Client, template: api::Create) -> Result<()> {
    // A wrong option is for the user to hear of, and not for their model.
    let mut trial = api::ShowPolicy::new();
    trial.of_new = Some(template.clone());
    crate::updates::call(&client, &trial)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let served = runtime.block_on(async {
        let serving = Server { client, template: template.into() }.serve(rmcp::transport::stdio()).await;
        anyhow::Context::context(serving, "no MCP client spoke on standard input")?.waiting().await?;
        Ok(())
    });
    // A command that is still running ends with this process.
    runtime.shutdown_background();
    served
}
