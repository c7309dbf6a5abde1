"""`edgeinfer serve`: an HTTP server for one model. It needs the `server` extra.

The path of a request:

    process      listening socket, startup and shutdown
    app, auth    routing; origin, host and API key checks
    handler      one request, from its upload (`upload`) to the end of its response
    openai/      the protocol adapter: JSON to an `APIRequest`, and chunks and errors to JSON
    service      reserves capacity (`admission`) and submits jobs from worker threads (`worker_pool`)
    engine_loop  steps the scheduler and delivers chunks to the handlers

`protocol` defines the adapter interface. Only `app` imports an adapter.
"""
